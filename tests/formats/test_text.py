"""Reading text files."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.errors import SpkidError
from spkid.formats.text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["", "é", "Zoé", "Zoë,1\r\n", "a;Œuvre €\n", "=1+1,<b>,§§§é", "x" * 9000 + "ü"]
)
def test_read_text_detects_encoding(tmp_path, text, encoding):
    (tmp_path / "list").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "list", 10**5) == text


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")), st.sampled_from(["utf-8", "utf-16"])
)
def test_read_text_unicode_round_trip(tmp_path_factory, text, encoding):
    path = tmp_path_factory.getbasetemp() / "unicode.txt"
    path.write_bytes(text.encode(encoding))
    assert read_text(path, 10**5) == text


@pytest.mark.parametrize(
    "content, message", [(None, "No such file"), (b"x" * 11, "limit"), (b"PK\3\4\0", "not a text")]
)
def test_read_text_errors(tmp_path, content, message):
    if content:
        (tmp_path / "list").write_bytes(content)
    with pytest.raises(SpkidError, match=message):
        read_text(tmp_path / "list", 10)
