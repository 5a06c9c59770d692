"""Escaping and normalization of names, for formats that cannot hold every string."""

import re
import unicodedata

_UNICODE_SPACES = [0x1680, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F, 0x3000, 0xFEFF]
_SPACES_AND_CONTROLS = "".join(map(chr, [*range(0x21), *range(0x7F, 0xA1), *_UNICODE_SPACES]))
_ESCAPE_BY_CHARACTER = {
    character: "".join(f"%{byte:02X}" for byte in character.encode())
    for character in _SPACES_AND_CONTROLS + "%"
}
_CHARACTER_BY_ESCAPE = {escape: character for character, escape in _ESCAPE_BY_CHARACTER.items()}
_PERCENT_ESCAPE = re.compile("|".join(_CHARACTER_BY_ESCAPE))
_ESCAPE_DIGITS = "|".join(escape.removeprefix("%") for escape in _CHARACTER_BY_ESCAPE)
_NEEDS_PERCENT_ESCAPE = re.compile(f"[{_SPACES_AND_CONTROLS}]|%(?={_ESCAPE_DIGITS})")
_CHANGED_BY_SPREADSHEETS = re.compile(r"\s*[=+\-@']|[\t\r]|(0\d+|[\d.]+[eE][+-]?\d+|\d{12,})$")
_LOST_IN_TABLES = re.compile(r"[\x00-\x1f]|\A\s|\s\Z")
_BYTE_ESCAPE = re.compile(rb"\\udc([0-9a-f]{2})")


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC, with ordinary spaces for no-break ones. macOS decomposes `é` in file names."""
    return name if name.isascii() else unicodedata.normalize("NFC", name).replace("\xa0", " ")


def escape_id(name: str) -> str:
    """Percent-encode whitespace and control characters, so that `Jean Luc` is the one token `Jean%20Luc`.

    A `%` is encoded only where it would otherwise be read as the start of such an escape.
    """
    return _NEEDS_PERCENT_ESCAPE.sub(lambda match: _ESCAPE_BY_CHARACTER[match[0]], name)


def unescape_id(token: str) -> str:
    """Invert `escape_id`, and apply `normalize_unicode`."""
    if "%" in token:
        token = _PERCENT_ESCAPE.sub(lambda match: _CHARACTER_BY_ESCAPE[match[0]], token)
    return normalize_unicode(token)


def escape_bytes(text: str) -> str:
    r"""Replace each byte that was not UTF-8 in a file name, a surrogate in `text`, with the text `\udcXX`."""
    return text.encode(errors="backslashreplace").decode()


def unescape_bytes(text: str) -> str:
    r"""Invert `escape_bytes`: `\udcXX` is the byte XX."""
    if "\\udc" not in text:
        return text
    escaped = text.encode(errors="surrogateescape")
    content = _BYTE_ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), escaped)
    return content.decode(errors="surrogateescape")


def escape_cell(text: str) -> str:
    """Escape `text` for a CSV file that a spreadsheet may open.

    Control characters and outer whitespace become byte escapes. An apostrophe is put before text that a
    spreadsheet would evaluate (`=1+1`) or convert to a number (`007`, `1e3`).
    """
    escaped = _LOST_IN_TABLES.sub(_format_byte_escapes, escape_bytes(text))
    return f"'{escaped}" if _CHANGED_BY_SPREADSHEETS.match(escaped) else escaped


def unescape_cell(cell: str) -> str:
    """Invert `escape_cell`, up to `escape_bytes`. An apostrophe that it would not have added stays."""
    if cell.startswith("'") and _CHANGED_BY_SPREADSHEETS.match(cell[1:]):
        cell = cell[1:]
    return escape_bytes(unescape_bytes(cell))


def _format_byte_escapes(match: re.Match[str]) -> str:
    return "".join(f"\\udc{byte:02x}" for byte in match[0].encode())
