"""Showing a user's text safely."""


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal shows them and obeys none."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
