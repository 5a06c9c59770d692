"""Lists that exceed a limit are rejected in bounded time and memory."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.corpora.layouts.json_records import read_json_records
from spkid.errors import SpkidError
from tests.limits import run_with_resource_limits

LONG_RECORD = '{"audio_filepath": "a.wav", "label": "a", "text": "' + "x" * 100_000 + '"}'
CASES = {
    "bomb.jsonl.gz": (lambda: "{}\n" * 5_000_000, "decompresses to more than the limit"),
    "lines.jsonl": (lambda: "{}\n" * 5_000_000, "limit of 10,000 errors"),
    "list.json": (lambda: "[" + "{}," * 5_000_000 + "{}]", "limit of 10,000 errors"),
    "rows.csv": (lambda: "path,speaker\n" + "a.wav,\n" * 2_000_000, "limit of 10,000 errors"),
    "nested.json": (lambda: "[" * 49_000, "line 1: "),
    "nested.jsonl": (lambda: '{"a":' + "[" * 99_000, "line 1: "),
    "long.jsonl": (lambda: "\n" + LONG_RECORD, "line 2: longer than the limit of 100,000"),
    "long.json": (lambda: f"[\n{LONG_RECORD}]", "at most 100,000 characters"),
}


@pytest.mark.parametrize("name", CASES)
def test_load_corpus_rejects_list_over_limit(tmp_path, name):
    create_text, expected = CASES[name]
    content = create_text().encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    code = f"""
        from spkid.corpora import DataSettings, load_corpus
        load_corpus(DataSettings(corpus={str(tmp_path / name)!r}), 0)
    """
    assert expected in run_with_resource_limits(code)


@given(
    st.lists(st.dictionaries(st.text(), st.lists(st.text()), max_size=2), max_size=3),
    st.sampled_from([None, 2]),
)
def test_read_json_records_array(tmp_path_factory, records, indent):
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text(json.dumps(records, indent=indent) + "\n")
    assert [record for _, record in read_json_records(str(path))] == records


@pytest.mark.parametrize("text", ["[{}", "[{},", "[{} {}]", "[{}] {}", "["])
def test_read_json_records_rejects_malformed_array(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(SpkidError, match="line 1"):
        list(read_json_records(str(tmp_path / "a.json")))
