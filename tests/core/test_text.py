from jaxelman.core.text import printable


def test_only_control_codes_are_escaped():
    assert printable("a\x1b[31m\n\x9b\u202e") == r"a\x1b[31m\n\x9b\u202e"
    assert printable(typed := "Größe α\u00a0$x_1$ \\n 入力") == typed
