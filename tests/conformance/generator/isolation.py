"""Running a step in a process of its own, since MXNet crashes on some inputs."""

import os
import pickle
import re


class Failure(Exception):
    pass


def brief(error):
    lines = [line for line in str(error).splitlines() if line.strip()]
    text = next(
        (line for line in reversed(lines) if "Error" in line), lines[-1] if lines else repr(error)
    )
    return re.sub(r"\S*/\S+\.(cc|h):\d+:?|\[\d\d:\d\d:\d\d\]|MXNetError:", "", text).strip()[:240]


def isolated(function, *args):
    """Call in a forked child, so that a crash or a stray write cannot affect other cases."""
    read_end, write_end = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            reply = (True, function(*args))
        except Exception as error:
            reply = (
                False,
                str(error) if isinstance(error, Failure) else "MXNet error: " + brief(error),
            )
        with os.fdopen(write_end, "wb") as pipe:
            pickle.dump(reply, pipe)
        os._exit(0)
    os.close(write_end)
    with os.fdopen(read_end, "rb") as pipe:
        payload = pipe.read()
    os.waitpid(pid, 0)
    ok, value = pickle.loads(payload) if payload else (False, "MXNet crashed")
    if not ok:
        raise Failure(value)
    return value


def attempt(function, *args):
    try:
        return isolated(function, *args), None
    except Failure as error:
        return None, str(error)
