"""Escaping of names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkid.formats.names import escape_cell, escape_id, normalize_unicode, unescape_id

NAME_PARTS = st.sampled_from(["%", "20", "25", "%20", "C2", "%A0", "\xa0", " ", "\n", "\u2028"]) | st.text()


@given(st.lists(NAME_PARTS).map("".join).filter(bool))
def test_escape_id_single_token_round_trip(name):
    assert escape_id(name).split() == [escape_id(name)]
    assert unescape_id(escape_id(name)) == normalize_unicode(name)


@pytest.mark.parametrize("name", ["007", "Zoé", "عمر", "a/b", "<b>", "=1+1", "100%", "a%41"])
def test_escape_id_preserves_ordinary_names(name):
    assert escape_id(name) == unescape_id(name) == name


def test_escape_id_percent_encodes_space():
    assert escape_id("Jean Luc") == "Jean%20Luc"


def test_escape_cell_protects_formulas_and_numbers():
    assert escape_cell(" =1") == r"\udc20=1"
    for name in "=1+1", "+1", "-a", "@b", "007", "1e3":
        assert escape_cell(name) == f"'{name}"
    for name in "Zoé", "1272", "a=b", "":
        assert escape_cell(name) == name
