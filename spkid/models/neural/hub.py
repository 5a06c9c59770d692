"""Model files, from the directory that SPKID_MODELS names or from the Hugging Face hub."""

import logging
import os
import re
from typing import NamedTuple

from spkid.errors import SpkidError

log = logging.getLogger(__name__)

MODEL_DIRECTORY_VARIABLE = "SPKID_MODELS"
HUB_PREFIX = "hf:"
HUB_NAME_PATTERN = re.compile(r"([\w.-]+/[\w.-]+)/([^@]+)(?:@(.+))?")
MAX_TIMEOUT_SECONDS = 86400
"""A timeout that was set to years, to disable it, overflows in the hub's HTTP client."""


class HubFile(NamedTuple):
    """A file in a repository of the Hugging Face hub."""

    local_name: str
    """Its name in the SPKID_MODELS directory."""
    repository: str
    file: str
    revision: str = "main"
    sha256: str = ""


def parse_hub_name(name: str) -> HubFile:
    """Parse `hf:OWNER/REPOSITORY/FILE`, with an optional `@REVISION`."""
    match = HUB_NAME_PATTERN.fullmatch(name.removeprefix(HUB_PREFIX))
    if not match:
        raise SpkidError(
            f"neural.model must have the form {HUB_PREFIX}OWNER/REPOSITORY/FILE.onnx, not {name}."
        )
    repository, file, revision = match.groups()
    return HubFile(f"{repository}/{file}".replace("/", "--"), repository, file, revision or "main")


def find_in_model_directory(name: str) -> str | None:
    """Return the path of the file `name` in the SPKID_MODELS directory, if it is there."""
    directory = os.environ.get(MODEL_DIRECTORY_VARIABLE, "")
    path = os.path.join(directory, name)
    return path if directory and os.path.isfile(path) else None


def fetch_model_file(hub_file: HubFile) -> str:
    """Return a local path of `hub_file`: in SPKID_MODELS, in the hub's cache, or after a download."""
    if local_path := find_in_model_directory(hub_file.local_name):
        return local_path
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(hub_file.repository, hub_file.file, revision=hub_file.revision)
    if isinstance(cached_path, str):
        return cached_path
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
    log.info("Looking for %s on the Hugging Face hub", hub_file.file)
    try:
        return hf_hub_download(hub_file.repository, hub_file.file, revision=hub_file.revision)
    except Exception as error:  # The client passes on the errors of whichever HTTP library it uses.
        url = f"https://huggingface.co/{hub_file.repository}/resolve/{hub_file.revision}/{hub_file.file}"
        raise SpkidError(
            f"The network could not be fetched ({type(error).__name__}). Download {url}, save it as "
            f"{hub_file.local_name} in a directory, and set {MODEL_DIRECTORY_VARIABLE} to that directory."
        ) from None
