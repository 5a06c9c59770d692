"""The corpus layouts. Each module has `matches_layout(source) -> bool` and `read_listing(source)`."""

import os

from spkid.corpora.layouts import (
    cnceleb,
    directories,
    json_lines,
    kaldi,
    librispeech,
    manifest,
    pattern,
    timit,
    voxceleb,
)
from spkid.corpora.rows import CorpusListing
from spkid.corpora.source import CorpusSource
from spkid.errors import SpkidError

LAYOUT_MODULES = {
    "json": json_lines,
    "manifest": manifest,
    "kaldi": kaldi,
    "librispeech": librispeech,
    "cnceleb": cnceleb,
    "voxceleb": voxceleb,
    "timit": timit,
    "folders": directories,
    "pattern": pattern,
}
"""By the value of `data.layout`, in the order in which they are tried."""
PATTERN_ADVICE = "If the file names hold the speaker, set data.pattern, such as '{speaker}_{take}.wav'."


def detect_layout(source: CorpusSource) -> str:
    """Return the name of the first layout that `source` matches, or the empty string."""
    return next((name for name, module in LAYOUT_MODULES.items() if module.matches_layout(source)), "")


def read_layout(source: CorpusSource, layout: str) -> CorpusListing:
    """Read the rows of `source` in the named `layout`, which may be `auto`."""
    if not os.path.exists(source.path):
        raise SpkidError(f"The corpus {source.path} does not exist.")
    if layout == "auto":
        layout = detect_layout(source)
    if not layout and source.audio_files:
        raise SpkidError(
            f"{source.path} has {len(source.audio_files):,} recordings, and no speaker labels. Put each "
            f"speaker's in a subdirectory, or let `spkid group` sort them. {PATTERN_ADVICE}"
        )
    listing = LAYOUT_MODULES[layout].read_listing(source) if layout else CorpusListing()
    description = f"{source.path} (layout: {layout})" if layout else source.path
    if not listing.rows and not listing.problems:
        raise SpkidError(
            f"No utterances found in {description}. Give a manifest with the columns path and speaker, or a "
            f"directory with one subdirectory of audio per speaker. {PATTERN_ADVICE}"
        )
    listing.notes.insert(0, f"Read {len(listing.rows):,} utterances from {description}.")
    return listing
