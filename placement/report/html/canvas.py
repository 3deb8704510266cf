"""What the pictures share: their width, the axis of time, and names that fit."""

import itertools
import math

from placement.util.text import duration, printable

WIDTH = 1040
# The margins of a chart, for the names of its rows and for a figure at the end of each.
LEFT, RIGHT = 120, 84
SPAN = WIDTH - LEFT - RIGHT


class Clock:
    """The horizontal axis of a step."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds or 1e-6

    def x(self, seconds: float) -> float:
        return LEFT + SPAN * seconds / self.seconds

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """A few round times, each with its place."""
        power = 10 ** math.floor(math.log10(self.seconds / 8))
        step = next(n * power for n in (1, 2, 5, 10) if 8 * n * power >= self.seconds)
        times = itertools.takewhile(lambda t: t <= self.seconds, itertools.count(step, step))
        return [(LEFT, "0"), *((self.x(time), duration(time)) for time in times)]


def clipped(text: object, most: int = 160) -> str:
    """At most `most` characters of `text`: its two ends, which is where names tend to differ."""
    whole = printable(str(text))
    if len(whole) <= most:
        return whole
    return f"{whole[: (most - 1) // 2]}\N{HORIZONTAL ELLIPSIS}{whole[-(most // 2) :]}"
