"""An archive's datasets and origin as text, for `spkid inspect`."""

from pathlib import Path

import yaml

from spkid.formats.archive import Archive


def describe_archive(path: Path) -> str:
    """Return YAML with the shape and dtype of each dataset in the archive at `path`, and its origin."""
    archive = Archive(path)
    content = {}
    for name, (shape, dtype) in archive.describe_datasets().items():
        dimensions = " x ".join(map(str, shape)) or "one"
        content[name] = f"{dimensions} {dtype}"
    description = {"content": content, "origin": archive.origin}
    return yaml.safe_dump(description, sort_keys=False, allow_unicode=True, width=110)
