"""Holding off Ctrl-C and its like over a few lines that must run whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Python's handlers of these signals until the block ends."""
    if threading.current_thread() is not threading.main_thread():  # Handlers never run here.
        yield
        return
    handlers = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}
    caught: list[tuple[Any, Any]] = []
    try:
        for number in handlers:
            signal.signal(number, lambda *arguments: caught.append(arguments))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in caught:
            handlers[number](number, frame)
