"""`Program`: the one thing that a front end hands over, to be planned, reported on and run."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from placement.compiler.driver import Source
from placement.compiler.lower.exchanges import as_copies
from placement.compiler.lower.unrolling import unrolled
from placement.compiler.offload.marks import offloads
from placement.compiler.plan import Plan, Run
from placement.cost.fitting.fit import fit_plan
from placement.cost.forecast import Forecast
from placement.cost.topology import TopologyLike, as_topology
from placement.devices import Mesh
from placement.errors import warn_of_changed_answers
from placement.ir.graph import Port
from placement.report.report import Report
from placement.runtime.distributed.agreement import agree_on
from placement.runtime.executables import Variant, as_compiled, compile_runs
from placement.runtime.runner import Runner


@dataclasses.dataclass(eq=False)
class Program:
    """A placed graph with its options. Each method does its work once, and remembers it."""

    source: Source
    _plan: Plan | None = None
    _is_checked: bool = False
    _is_prepared: bool = False
    # What has been compiled for it, on the way to a plan that fits too.
    _executables: dict[Variant, Any] = dataclasses.field(default_factory=dict)

    def plan(self) -> Plan:
        """The plan of a step. It needs no devices, and nothing is compiled."""
        if self._plan is None:
            self._plan = fit_plan(self.source, advises=True)
        return self._plan

    def inputs(self) -> Sequence[Port]:
        """The inputs, with their specs and memory spaces. Only for those is a plan needed."""
        ports = self.source.graph.inputs
        is_open = self._offloads or any(isinstance(port.place, Mesh) for port in ports)
        return self.plan().inputs if is_open else ports

    def settled_inputs(self) -> Sequence[Port]:
        """The inputs of the plan that is to run. What is offloaded may depend on XLA's figures."""
        if self._offloads:
            self._check_limit()
        return self.inputs()

    def report(self, topology: TopologyLike | None = None) -> Report:
        """What a step costs, with XLA's own figures for whatever has been compiled."""
        plan = unrolled(as_compiled(self.plan(), self._executables))
        return Report(Forecast(self.source, plan, as_topology(topology, plan.devices)))

    def prepare(self) -> Plan:
        """The plan that is to run here. A memory limit is checked, and the processes agree."""
        if not self._is_prepared:
            self._check_limit()
            warn_of_changed_answers(self.plan().findings)
            agree_on(self.plan())
            self._is_prepared = True
        return self.plan()

    def compile(self) -> Runner:
        """The plan, ready to run."""
        return self._runner

    @functools.cached_property
    def _runner(self) -> Runner:
        runner = Runner(self.prepare())
        self._executables = runner.executables
        return runner

    @functools.cached_property
    def _offloads(self) -> bool:
        return offloads(self.source.graph, self.source.options)

    def _check_limit(self) -> None:
        if self.source.options.memory_limit is not None and not self._is_checked:
            self._plan = fit_plan(self.source, self._measured, advises=True)
            self._is_checked = True

    def _measured(self, plan: Plan) -> Plan:
        runs = (each for each in as_copies(unrolled(plan, most=1)).step if isinstance(each, Run))
        self._executables |= compile_runs(runs)
        return as_compiled(plan, self._executables)
