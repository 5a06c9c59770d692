"""The Python API, as docs/api.md describes it. Each name imported here is also an attribute of `spkid`."""

# ruff: noqa: F401

from spkid.device import use_device
from spkid.diarization.linking import link_speakers
from spkid.diarization.pipeline import diarize
from spkid.diarization.search.indexing import IndexUpdate, index
from spkid.diarization.search.queries import SearchResult, search
from spkid.diarization.speaker_data import (
    TalkTime,
    embed_speakers,
    measure_talk_time,
    remove_overlap,
    write_speaker_audio,
)
from spkid.diarization.speaker_speech import cut_speaker_audio
from spkid.diarization.tracking import track
from spkid.diarization.transcripts import label_transcript
from spkid.errors import NoSpeech, NotAudio, SpkidError, TooLittleSpeech, UnknownName, UnsuitedAudio
from spkid.evaluation.metrics.diarization import evaluate_turns
from spkid.evaluation.metrics.rttm_scoring import evaluate_rttm
from spkid.experiment.export.model_export import export
from spkid.experiment.python_api import Utterance, run
from spkid.formats.embeddings import read_vectors, write_vectors
from spkid.formats.rttm import Turn, read_rttm, write_rttm
from spkid.formats.transcripts import read_transcript, write_transcript
from spkid.inference.batch.embedding import Embedded, Skipped, embed
from spkid.inference.batch.grouping import Grouping, group, group_vectors
from spkid.inference.batch.label_audit import Audit, Suspect, audit
from spkid.inference.model import Model
from spkid.inference.recognizer import Identification, Match, Speakers, Verdict, match
from spkid.inference.recording import Audio
from spkid.inference.saved_embeddings import Embedding
from spkid.inference.speaker_store import Enrolled, Store
from spkid.inference.thresholds.tuning import tune
