"""The model's key on saved embeddings."""

import numpy as np
import pytest

from spkid import Embedding, Model, Speakers, SpkidError, group_vectors, read_vectors

NAME = "simulated012"


@pytest.mark.parametrize("extension", ["npz", "h5"])
def test_verify_refuses_embedding_of_other_model(spkid, model, exported, files, tmp_path, extension):
    audio_path = files(NAME, "test")[0]
    output_path = tmp_path / f"vectors.{extension}"
    spkid("embed", model, audio_path, "--out", output_path)
    (vector,) = read_vectors(output_path).values()
    other_model = Model(exported("gmm-svm", "seed=1") / "model.h5")
    assert other_model.embedding_dim == len(vector)
    speakers = Speakers(model, ":memory:")
    other_speakers = Speakers(other_model, ":memory:")
    speakers.enrol(NAME, files(NAME, "enrol"))
    other_speakers.enrol(NAME, files(NAME, "enrol"))

    expected_score = pytest.approx(speakers.verify(NAME, audio_path).score, abs=1e-4)
    assert speakers.verify(NAME, vector).score == expected_score
    assert speakers.verify(NAME, np.asarray(vector)).score == expected_score
    for embedding in (vector, Embedding(vector, 2), Model(model).embed(audio_path)):
        with pytest.raises(SpkidError, match="extracted by another model"):
            other_speakers.verify(NAME, embedding)
    with pytest.raises(SpkidError, match="extracted by another model"):
        group_vectors(other_model, {"a": vector})
