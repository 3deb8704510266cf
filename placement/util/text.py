"""Text for people: a user's words shown safely, and quantities to three figures or so."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal shows them and obeys none."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(nbytes: int) -> str:
    """Bytes in binary units: `32.0 KiB`."""
    return _scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"))


def size_argument(nbytes: int) -> int | str:
    """Bytes as someone would write a `memory_limit`, exactly: `"60GiB"`, or else the number."""
    return nbytes if nbytes % 2**30 else f"{nbytes >> 30}GiB"


def count(number: int) -> str:
    """A large number in decimal units: `1.25 G`."""
    return _scaled(number, 1000, ("", "k", "M", "G", "T", "P", "E")).rstrip()


def duration(seconds: float) -> str:
    """A time: `1.25 ms`. Microseconds are `us`, which every terminal can show."""
    return _scaled(round(seconds * 1e9), 1000, ("ns", "us", "ms", "s"))


def _scaled(number: int, base: int, units: Sequence[str]) -> str:
    power = 0
    while power + 1 < len(units) and 2 * number >= (2 * base - 1) * base**power:
        power += 1
    hundredths = (200 * number + base**power) // (2 * base**power)
    if power == 0 or hundredths >= 9995:
        return f"{(hundredths + 50) // 100} {units[power]}"
    return f"{number / base**power:.{2 if hundredths < 1000 else 1}f} {units[power]}"
