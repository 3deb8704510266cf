"""What the benchmarks share: timing in turns, ratios with their spread, workers and tables.

A machine's speed drifts, so contenders take short turns within one run, and a ratio is taken
within each round. MXNet's environment imports this file too, and has neither JAX nor Rich.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple


class Spread(NamedTuple):
    """The median of some measurements, and their range."""

    median: float
    low: float
    high: float

    def __str__(self):
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


def ratio(numerators, denominators):
    """The spread of the ratios of two contenders' times, round by round."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return Spread(statistics.median(ratios), min(ratios), max(ratios))


def milliseconds(times):
    """The median of some times in seconds, for a table."""
    value = 1e3 * statistics.median(times)
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def timed(function):
    """The seconds that one call takes."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def turn(step, seconds):
    """The median time of `step`, called for about `seconds` after one call that warms it up."""
    step()
    end = time.perf_counter() + seconds
    times = [timed(step)]
    while time.perf_counter() < end:
        times.append(timed(step))
    return statistics.median(times)


def take_turns(contenders, rounds, measure):
    """`measure(contender)` in each round, by name. Each round starts with the next contender."""
    names = list(contenders)
    times = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(measure(contenders[name]))
    return times


def compare(steps, options):
    """The time of each of these functions in each round, for the options of `parser`."""
    return take_turns(steps, options.rounds, lambda step: turn(step, options.seconds))


def count(text):
    """A command-line argument that is 1 or more."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def parser(description, rounds=7, seconds=0.2):
    """A command line with the options that say how long to measure."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--rounds", type=count, default=rounds, help="turns for each contender")
    result.add_argument("--seconds", type=float, default=seconds, help="the length of a turn")
    return result


def peak_mebibytes():
    """The most memory that this process has had resident."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def cores():
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def print_table(title, columns, rows):
    """Print a table in Markdown, as the docs have it."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=200, markup=False, highlight=False).print(title, table)


def in_new_process(function, *arguments):
    """The function's result, from a process with empty caches and no memory used yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


class Worker:
    """A process that ends in `serve(target)`, and whose target's methods can be called."""

    def __init__(self, command, **environment):
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **environment},
        )

    def call(self, method, *arguments):
        """The method's result. Arguments and results are whatever JSON can hold."""
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        raise SystemExit(f"`{' '.join(self._process.args)}` ended during {method}; see above.")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.communicate()


def serve(target):
    """Answer a `Worker`'s calls until it closes. Anything else that is printed goes to stderr."""
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(target, method)(*arguments)), file=replies, flush=True)
