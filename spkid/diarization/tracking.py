"""Speaker tracking: diarization, followed by the identification of each speaker among the enrolled."""

from collections.abc import Iterator, Sequence
from itertools import count, repeat

from spkid.clustering.speaker_count import SpeakerCountRange, make_speaker_count_range
from spkid.diarization.intervals import compute_union
from spkid.diarization.pipeline import build_diarizer, diarize_audio
from spkid.diarization.speaker_speech import cut_identification_speech
from spkid.errors import NoSpeech, TooLittleSpeech
from spkid.formats.rttm import UNKNOWN_SPEAKER, TimeSpan, Turn
from spkid.inference.recognizer import Speakers
from spkid.inference.recording import Audio, Channel
from spkid.inference.thresholds.decision import DecisionRule
from spkid.inference.thresholds.rates import Rate
from spkid.parallel import map_in_threads, use_threads


def track(
    speakers: Speakers,
    audio: Audio,
    far: Rate | None = None,
    channel: Channel = None,
    *,
    num_speakers: int | None = None,
    min_speakers: int | None = None,
    max_speakers: int | None = None,
    speech: Sequence[TimeSpan] | None = None,
    jobs: int | None = None,
    threshold: float | None = None,
    separate_unknown: bool = False,
) -> list[Turn]:
    """Return the turns under the names of the enrolled `speakers`, or `unknown`.

    With `separate_unknown`, the other speakers are `unknown1`, `unknown2` and so on, in order of appearance.
    `far` or `threshold` is as in `Speakers.identify`. The other parameters are those of `diarize`.
    """
    count_range = make_speaker_count_range(num_speakers, min_speakers, max_speakers)
    rule = DecisionRule(far, threshold)
    check_tracking_supported(speakers, rule)
    with use_threads(jobs):
        return track_speakers(speakers, rule, audio, count_range, speech, channel, separate_unknown)


def check_tracking_supported(speakers: Speakers, rule: DecisionRule) -> None:
    """Raise the errors that do not depend on the audio, so that they are not repeated for each recording."""
    rule.check_model(speakers.model)
    speakers.check_can_identify(rule)
    build_diarizer(speakers.model)


def track_speakers(
    speakers: Speakers,
    rule: DecisionRule,
    audio: Audio,
    count_range: SpeakerCountRange,
    speech: Sequence[TimeSpan] | None = None,
    channel: Channel = None,
    separate_unknown: bool = False,
) -> list[Turn]:
    """Diarize `audio`, and identify each of its speakers once, from their non-overlapped speech."""
    turns, recordings_by_label = diarize_audio(speakers.model, audio, count_range, speech, channel)

    def identify_label(label: str) -> str | None:
        try:
            test = cut_identification_speech(speakers.model, recordings_by_label[label], turns, label)
            return speakers.identify_speech(test, rule, top=1).name
        except NoSpeech, TooLittleSpeech:
            return None

    labels = list(recordings_by_label)
    unknown_names = _generate_unknown_names(speakers) if separate_unknown else repeat(UNKNOWN_SPEAKER)
    names = {
        label: name or next(unknown_names)
        for label, name in zip(labels, map_in_threads(identify_label, labels))
    }
    named_turns = []
    for name in set(names.values()):
        intervals = compute_union([turn[:2] for turn in turns if names[turn.speaker] == name])
        named_turns += [Turn(start, end, name) for start, end in intervals.tolist()]
    return sorted(named_turns)


def _generate_unknown_names(speakers: Speakers) -> Iterator[str]:
    """Yield `unknown1`, `unknown2` and so on, except the names that are enrolled."""
    names = (f"{UNKNOWN_SPEAKER}{number}" for number in count(1))
    return (name for name in names if not speakers.store.has_speaker(name))
