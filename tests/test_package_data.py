"""The files that the wheel needs beside the source."""

from configparser import ConfigParser
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_package_data_lists_every_data_file():
    config = ConfigParser()
    config.read(ROOT / "setup.cfg")
    package = ROOT / "spkid"
    patterns = config["options.package_data"]["spkid"].split(",")
    listed_paths = {path for pattern in patterns for path in package.glob(pattern.strip())}
    extensions = {".h5", ".json", ".yaml", ".html", ".css"}
    assert {path for path in package.rglob("*") if path.suffix in extensions} <= listed_paths
