"""A remark about a placement, made wherever it is noticed and shown in the report."""

from typing import NamedTuple


class Finding(NamedTuple):
    """`kind` is a stable word for programs, and `message` a sentence or two for people."""

    kind: str
    message: str
