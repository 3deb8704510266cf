from collections import Counter

import pytest

import placement as pl
from placement.core.groups import GroupMap
from placement.cost.memory import Kind, changes, peaks
from placement.plan.plan import Run, nbytes
from placement.runtime.compiler import compile_runs
from placement.symbol.program import SymbolProgram
from tests.report.nets import TWO_GPUS, mlp

MIB = 2**20


def plan_of(net, shape, group2ctx=None, grad_req=None, options=None):
    groups = GroupMap(group2ctx, None)
    return SymbolProgram(net, groups, {"data": shape}, None, grad_req, options).main_plan()


def chain(layer, depth):
    net = pl.sym.Variable("data")
    for _ in range(depth):
        net = layer(net)
    return net


def dense(net):
    return pl.sym.FullyConnected(net, num_hidden=256).tanh()


def peak(plan):
    return peaks(plan)[pl.cpu(0)]


@pytest.mark.parametrize("bulk", [None, 1])
def test_elementwise_work_needs_no_memory_between_input_and_output(bulk):
    # Fused in one segment, and in many, each overwrites the buffer of the one before.
    plan = plan_of(chain(pl.sym.sin, 10), (512, 512), options=pl.Options(bulk_forward=bulk))
    assert +peak(plan) == {Kind.INPUTS: MIB, Kind.ACTIVATIONS: MIB}


def test_activations_grow_with_depth_in_training_only():
    def activations(depth, grad_req):
        return peak(plan_of(chain(dense, depth), (1024, 256), grad_req=grad_req))[Kind.ACTIVATIONS]

    assert activations(12, "null") == activations(4, "null")
    assert activations(12, None) - activations(4, None) >= 8 * MIB


@pytest.mark.parametrize("grad_req", [None, "null", "add"])
def test_a_step_ends_holding_its_inputs_and_outputs(grad_req):
    plan = plan_of(mlp(), (1024, 784), TWO_GPUS, grad_req)
    held = Counter()
    for change in changes(plan):
        held[change.device, change.kind] += change.nbytes
        assert held[change.device, change.kind] >= 0
    assert held.total() == nbytes({port.value for port in (*plan.inputs, *plan.outputs)})
    assert held[pl.gpu(1), Kind.COPIES] == 0


def test_a_copy_takes_memory_on_its_destination():
    plan = plan_of(mlp(), (64, 784), TWO_GPUS, "null")
    assert peaks(plan)[pl.gpu(1)][Kind.COPIES] == 64 * 128 * 4


def test_the_peak_of_training_is_near_that_with_xlas_own_temporaries(monkeypatch):
    plan = plan_of(pl.sym.SoftmaxOutput(chain(dense, 6)), (2048, 256))
    estimated = peak(plan).total()
    compiled = compile_runs(each for each in plan.step if isinstance(each, Run))
    xlas = {
        variant.segment.graph: executable.memory_analysis().temp_size_in_bytes
        for variant, executable in compiled.items()
    }
    monkeypatch.setattr("placement.cost.memory.temporary_bytes", xlas.get)
    assert estimated == pytest.approx(peak(plan).total(), rel=0.35)
