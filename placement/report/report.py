"""The report of a plan."""

from placement.plan.plan import Plan


class Report:
    """What one step of a placed model costs."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan


def make_report(plan: Plan) -> Report:
    """The report of `plan`."""
    return Report(plan)
