"""A remark about a placement, made wherever it is noticed and shown in the report."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from placement.core.errors import PlacementWarning

# The one finding that is about the answer, and so must not wait for the user to ask for a report.
BATCH_NORM_PER_PART = "batch_norm_per_part"


class Finding(NamedTuple):
    """`kind` is a stable word for programs, and `message` a sentence or two for people."""

    kind: str
    message: str


def warn_of_changed_answers(findings: Iterable[Finding]) -> None:
    """Warn of the findings that say a result will differ from that on one device."""
    for finding in findings:
        if finding.kind == BATCH_NORM_PER_PART:
            warnings.warn(finding.message, PlacementWarning, stacklevel=5)
