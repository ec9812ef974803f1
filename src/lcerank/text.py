"""Make user-supplied text safe to encode, to print to a terminal and to write to a table."""

import re

# C0 and C1 controls, the Unicode line and paragraph separators, and bidirectional overrides.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA_PREFIX = re.compile(r"(?!-\d+(\.\d+)?\Z)\s*[-+=@＝＋－＠]")


def sanitize_text(text: str) -> str:
    """Return `text` with each lone surrogate, which UTF-8 cannot encode, replaced by `?`."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def escape_control_characters(text: str, keep: str = "\n") -> str:
    r"""Return `text` with each control character that is not in `keep` written as an escape, such as `\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0] if match[0] in keep else repr(match[0])[1:-1], text)


def escape_cell(text: str) -> str:
    """Return `text` as a single-line table cell, with a leading `'` if a spreadsheet would evaluate it as a formula."""
    text = escape_control_characters(text, keep="")
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text
