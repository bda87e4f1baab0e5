"""Read a number as people type it."""

# Word processors turn a minus sign into a dash, and East Asian keyboards type wide forms of ASCII.
_WIDE_FORMS = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_AS_ASCII = _WIDE_FORMS | dict.fromkeys(map(ord, "\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}"), ord("-"))


def parse_number(text: str) -> float:
    """Read a decimal or a fraction such as "1/3". Anything else is a `ValueError`."""
    top, slash, bottom = text.translate(_AS_ASCII).partition("/")
    if not slash:
        return float(top)
    if float(bottom) == 0:
        raise ValueError(f"{text} divides by zero")
    return float(top) / float(bottom)


def is_number(text: str) -> bool:
    try:
        parse_number(text)
    except ValueError:
        return False
    return True
