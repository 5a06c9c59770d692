"""Phone transcripts from words and from TIMIT's label files."""

import numpy as np
import pytest

from spkid.errors import SpkidError
from spkid.models.phones.transcripts import PHONE_SETS, read_timit_transcripts, transcribe_texts

TIMIT = PHONE_SETS["timit"]


def format_transcripts(transcripts):
    """Return each transcript as text, with "_" for optional silence."""
    symbols = np.array([*PHONE_SETS["cmudict"].phones, "_"])
    return [" ".join(symbols[transcript]) for transcript in transcripts]


def test_transcribe_texts_guesses_only_few_oov_words_on_request():
    texts = ["I\u2019ll SEE, me.", "me me me me moosekuy", "me moosekuy", "me me me me 42", ""]

    exact = format_transcripts(transcribe_texts(texts, guess_oov=False))
    guessed = format_transcripts(transcribe_texts(texts, guess_oov=True))

    assert exact == ["_ ay l _ s iy _ m iy _", "", "", "", ""]
    assert guessed == [exact[0], "_ m iy " * 4 + "_ m uw s k ah iy _", "", "", ""]


def test_timit_phone_set_48_models_and_39_classes():
    assert len(set(TIMIT.phones)) == 48
    assert len(set(TIMIT.scoring_classes)) == 39


def test_read_timit_transcripts_folds_labels_and_skips_sa_sentences(tmp_path):
    paths = [tmp_path / "SX1.PHN", tmp_path / "SA1.PHN"]
    for path in paths:
        path.write_bytes(b"\xef\xbb\xbf0 9 h#\r\n9 12 q\r\n\r\n12\t20\tAX-H\r\n20 30 bcl")

    sx_transcript, sa_transcript = read_timit_transcripts([str(path) for path in paths])

    assert [TIMIT.phones[index] for index in sx_transcript] == ["sil", "ax", "vcl"]
    assert [TIMIT.phones[index] for index in TIMIT.scoring_classes[sx_transcript]] == ["sil", "ah", "sil"]
    assert not len(sa_transcript)


def test_read_timit_transcripts_rejects_unknown_phone(tmp_path):
    path = tmp_path / "SX1.PHN"
    path.write_text("0 9 h#\n9 12 xx\n")
    with pytest.raises(SpkidError, match="SX1.PHN, line 2"):
        read_timit_transcripts([str(path)])
