"""Recognition of a manifest's columns from their headers."""

import re
from collections import Counter

from spkid.corpora.layouts import speechbrain
from spkid.formats.names import normalize_unicode


def _list_time_aliases(*words: str) -> tuple[str, ...]:
    units = ("", "s", "sec", "secs", "seconds")
    return tuple(word + suffix + unit for word in words for suffix in ("", "time") for unit in units)


ALIASES_BY_COLUMN = {
    "utterance": ("utterance", "utteranceid", "utt", "uttid"),
    "path": ("path", "filepath", "audiopath", "wavpath", "file", "filename", "audio", "wav"),
    "speaker": ("speaker", "speakerid", "spk", "spkid", "speakername", "clientid"),
    "session": ("session", "sessionid"),
    "sex": ("sex", "gender"),
    "role": ("role",),
    "text": ("text", "transcript", "transcription"),
    "start": _list_time_aliases(
        "start", "begin", "onset", "offset", "segmentstart", "beg", "tbeg", "tmin", "xmin"
    ),
    "end": _list_time_aliases("end", "stop", "segmentend", "finish", "tend", "tmax", "xmax"),
    "channel": ("channel",),
}
"""Each column's headers, without case, spaces or punctuation. The first one that a table has is used."""
DURATION_ALIASES = _list_time_aliases("duration", "dur", "length", "len", "tdur")
ONSET_ALIASES = _list_time_aliases("onset")
OFFSET_ALIASES = _list_time_aliases("offset")
OTHER_UNITS = r"(time)?(ms|msec|millis\w*|mins?|minutes|samples?|frames?)"
TIME_IN_OTHER_UNITS = re.compile(r"(segment)?(start|begin|onset|offset|end|stop)" + OTHER_UNITS)
DURATION_IN_OTHER_UNITS = re.compile(r"(duration|dur|length|len|num|n)" + OTHER_UNITS)


class ManifestHeader:
    """The meaning of each of the `names` in a manifest's header row.

    Attributes:
        columns: The index of each column of `ALIASES_BY_COLUMN` that is present.
        extra_columns: The index of each other column, by its normalized name.
        duration_index: The index of the segments' durations. Without a start, a duration only describes the
            file, so this is None.
    """

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._keys = list(map(_normalize_header, names))
        self._index_by_key = {key: index for index, key in enumerate(self._keys)}
        self.is_speechbrain = self._index_by_key.keys() >= speechbrain.REQUIRED_HEADERS
        self.is_common_voice = "clientid" in self._index_by_key
        self.columns = self._find_columns()
        self.extra_columns = {
            _normalize_extra_name(name): index
            for index, name in enumerate(names)
            if name and index not in self.columns.values()
        }
        self.duration_index = self._find_index(DURATION_ALIASES) if "start" in self.columns else None

    def list_problems(self) -> list[str]:
        """Return a message for each repeated column, and each time column that cannot be read."""
        column_names = [
            _normalize_header(name) if ManifestHeader([name]).columns else _normalize_extra_name(name)
            for name in self.names
            if name
        ]
        problems = [
            f"two columns are named {name}" for name, count in Counter(column_names).items() if count > 1
        ]
        has_start = "start" in self.columns
        has_end = "end" in self.columns
        has_duration = self._find_index(DURATION_ALIASES) is not None
        if has_end and has_duration and not has_start:
            problems.append("segments with an end and a duration need a start column")
        for index, (name, key) in enumerate(zip(self.names, self._keys)):
            if index in self.columns.values():
                continue
            if has_start and key in OFFSET_ALIASES:
                start_name = self.names[self.columns["start"]]
                problems.append(f"both {start_name} and {name} could be a segment's start; rename one")
            is_needed_duration = has_start and not has_duration and DURATION_IN_OTHER_UNITS.fullmatch(key)
            if not (has_start and has_end) and (TIME_IN_OTHER_UNITS.fullmatch(key) or is_needed_duration):
                problems.append(
                    f"the column {name} is not in seconds; give start and end in seconds, or rename it"
                )
        return problems

    def _find_index(self, aliases: tuple[str, ...]) -> int | None:
        return next((self._index_by_key[alias] for alias in aliases if alias in self._index_by_key), None)

    def _find_columns(self) -> dict[str, int]:
        indices = {column: self._find_index(aliases) for column, aliases in ALIASES_BY_COLUMN.items()}
        columns = {column: index for column, index in indices.items() if index is not None}
        if self.is_speechbrain:
            columns.setdefault("utterance", self._keys.index("id"))
        offset_index = self._find_index(OFFSET_ALIASES)
        if offset_index is not None and self._find_index(ONSET_ALIASES) is not None:
            columns.setdefault("end", offset_index)  # Beside an onset, an offset is the end.
        if self._index_by_key.keys() >= {"from", "to"} and not columns.keys() & {"start", "end"}:
            columns |= {"start": self._index_by_key["from"], "end": self._index_by_key["to"]}
        return columns


def _normalize_header(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _normalize_extra_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", normalize_unicode(name).lower())
