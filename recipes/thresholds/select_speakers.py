"""Write a manifest whose background has only a few speakers, each with several sessions.

usage: select_speakers.py OUT.csv MANIFEST.csv SPEAKER_COUNT
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path


def main(output_path, manifest, speaker_count):
    with open(manifest, newline="", encoding="utf-8-sig") as file:
        rows = [
            row | {"path": Path(manifest).absolute().parent / row["path"]} for row in csv.DictReader(file)
        ]
    sessions = defaultdict(set)
    for row in rows:
        if row["role"] == "background":
            sessions[row["speaker"]].add(row["session"])
    speakers = [name for name in sessions if len(sessions[name]) > 1][: int(speaker_count)]
    with open(output_path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row for row in rows if row["role"] != "background" or row["speaker"] in speakers)


if __name__ == "__main__":
    main(*sys.argv[1:])
