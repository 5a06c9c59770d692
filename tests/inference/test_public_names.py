"""The lazily imported attributes of the package `spkid`."""

import spkid
from spkid import api


def test_package_exports_api_names():
    api_names = sorted(name for name in vars(api) if not name.startswith("_"))
    assert spkid.__all__ == api_names
    assert set(api_names) < set(dir(spkid))
    assert all(getattr(spkid, name) == getattr(api, name) for name in api_names)


def test_dir_lists_existing_attributes():
    assert {"Speakers", "embed", "group", "audit", "NoSpeech"} <= set(dir(spkid))
    assert all(hasattr(spkid, name) for name in dir(spkid))
