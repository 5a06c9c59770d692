"""The config's `data:` section."""

from typing import Annotated, Literal

from spkid.core.settings import Section, doc

LayoutName = Literal[
    "auto", "json", "manifest", "kaldi", "librispeech", "cnceleb", "voxceleb", "timit", "folders", "pattern"
]


class DataSettings(Section, frozen=True):
    """The corpus, and how it is split where it gives no roles."""

    corpus: Annotated[str, doc("A manifest, or a directory in one of the known layouts.")] = ""
    background: Annotated[
        tuple[str, ...], doc("Other corpora, used only as background (training) data.")
    ] = ()
    adapt: Annotated[
        tuple[str, ...], doc("Corpora or directories of unlabelled in-domain audio, for domain adaptation.")
    ] = ()
    trials: Annotated[
        str | tuple[str, ...],
        doc("A trial list, or several. Without one, every test is scored against every speaker."),
    ] = ""
    trial_names: Annotated[
        tuple[str, ...], doc("With several trial lists, their names in results; by default the file names.")
    ] = ()
    layout: Annotated[LayoutName, doc("The corpus's format or directory structure; auto detects it.")] = (
        "auto"
    )
    pattern: Annotated[str, doc("A template of the file names, such as {text}_{speaker}_{take}.wav.")] = ""
    allow_commands: Annotated[bool, doc("Run the shell commands in a Kaldi wav.scp.")] = False
    skip_bad: Annotated[bool, doc("Skip missing or unusable audio, and list it in the results.")] = False
    find_altered_copies: Annotated[
        bool, doc("Also reject near-duplicates: tests that are re-encoded or resampled training audio.")
    ] = True
    enrol_share: Annotated[
        float,
        doc(
            "Where no roles are given: the fraction of each speaker's utterances for enrollment.", gt=0, lt=1
        ),
    ] = 0.5
    tests: Annotated[
        int | None, doc("Instead of enrol_share: the number of each speaker's utterances to test.", ge=1)
    ] = None
    most_speakers: Annotated[
        int | None,
        doc("Where no roles are given: the maximum number of evaluated speakers; the rest are unused.", ge=2),
    ] = None
    background_share: Annotated[
        float,
        doc("Where no roles are given: the fraction of a large corpus's speakers to train on.", ge=0, lt=1),
    ] = 0.5
    large_corpus: Annotated[
        int, doc("The minimum number of speakers for which background_share applies.", ge=2)
    ] = 100
    channel: Annotated[str, doc("The channel of rows that name none: left, right or a number from 0.")] = ""

    def __post_init__(self) -> None:
        list_count = len(self.trial_paths)
        if (
            list_count > 1
            and self.trial_names
            and not (len(self.trial_names) == len(set(self.trial_names) - {""}) == list_count)
        ):
            raise ValueError(
                f"trial_names needs {list_count} different names, one for each of trials, "
                f"got {list(self.trial_names)}"
            )

    @property
    def trial_paths(self) -> tuple[str, ...]:
        """The paths in `trials`."""
        return tuple(filter(None, [self.trials] if isinstance(self.trials, str) else self.trials))

    def find_unused_keys(self) -> dict[str, str]:
        """Return the keys that other keys make ineffective, each with the reason."""
        ignores_pattern = self.layout not in ("auto", "pattern")
        return {
            **self._mark_unused_if(self.tests, "data.tests takes its place", "enrol_share"),
            **self._mark_unused_if(ignores_pattern, f"data.layout is {self.layout}", "pattern"),
            **self._mark_unused_if(
                len(self.trial_paths) < 2, "data.trials is not several lists", "trial_names"
            ),
        }
