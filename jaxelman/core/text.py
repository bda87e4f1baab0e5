"""Show users' text, such as a layer's name, as text."""

import unicodedata

# Control codes, line and paragraph separators, and lone surrogates.
_ESCAPED_CATEGORIES = "Cc", "Zl", "Zp", "Cs"
# These change the order in which the rest of a line is shown.
_REORDERING = "LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"


def printable(text: str) -> str:
    """The text as typed, on one line, with Python's escapes for what a terminal would obey."""
    return "".join(ascii(sign)[1:-1] if _is_control(sign) else sign for sign in text)


def _is_control(sign: str) -> bool:
    return (
        unicodedata.category(sign) in _ESCAPED_CATEGORIES
        or unicodedata.bidirectional(sign) in _REORDERING
    )
