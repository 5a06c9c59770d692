"""Download of LibriSpeech (Panayotov, Chen, Povey and Khudanpur, 2015; CC BY 4.0), from OpenSLR."""

import logging
import tarfile
from collections.abc import Sequence
from pathlib import Path

import pooch

from spkid.errors import SpkidError, raise_if_errors

log = logging.getLogger(__name__)

MD5 = {
    "dev-clean": "42e2234ba48799c1f50f24a7926300a1",
    "dev-other": "c8d0bcc9cca99d4f8b62fcc847357931",
    "test-clean": "32fa31d27d2e1cad72775fee3f4849a9",
    "test-other": "fb5a50374b501bb3bac4815ee91d3135",
    "train-clean-100": "2a93770f6d5c6c964bc36631d331a522",
    "train-clean-360": "c0e676e450a7ff2f54aeade5171606fa",
    "train-other-500": "d1a0fd59409feb2c614ce4d30c387708",
}
"""The published checksum of each part."""


def download_librispeech(output_directory: Path, parts: Sequence[str], mirror: str) -> Path:
    """Download the `parts` that are missing from the base URL `mirror`, and return the corpus's directory.

    A part appears in that directory only after it has been verified and completely extracted.
    """
    raise_if_errors(
        f"LibriSpeech has {', '.join(MD5)}, but not:", [part for part in parts if part not in MD5]
    )
    corpus_directory = output_directory / "LibriSpeech"
    for part in parts:
        if not (corpus_directory / part).is_dir():
            tar_path = _download_part(part, mirror, output_directory / ".downloads")
            _extract_part(tar_path, output_directory / ".unpacking", corpus_directory)
            tar_path.unlink()
    return corpus_directory


def _download_part(part: str, mirror: str, download_directory: Path) -> Path:
    file_name = f"{part}.tar.gz"
    url = f"{mirror.rstrip('/')}/{file_name}"
    try:
        return Path(pooch.retrieve(url, f"md5:{MD5[part]}", file_name, download_directory, progressbar=True))
    except ValueError:
        raise SpkidError(
            f"{url} does not have the published checksum. Try again, or another --mirror."
        ) from None
    except OSError as error:
        raise SpkidError(f"Cannot download {url}: {error}") from None


def _extract_part(tar_path: Path, staging_directory: Path, corpus_directory: Path) -> None:
    log.info("Unpacking %s", tar_path.name)
    with tarfile.open(tar_path) as tar_file:
        tar_file.extractall(staging_directory, filter="data")
    corpus_directory.mkdir(exist_ok=True)
    extracted_directory = staging_directory / "LibriSpeech"
    # The part's directory marks it as complete, so it is moved last. Every part has the same metadata files.
    for entry in sorted(extracted_directory.iterdir(), key=Path.is_dir):
        if (corpus_directory / entry.name).exists():
            entry.unlink()
        else:
            entry.rename(corpus_directory / entry.name)
    extracted_directory.rmdir()
    staging_directory.rmdir()
