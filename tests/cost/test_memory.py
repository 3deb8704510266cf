from collections import Counter

import pytest

import placement as pl
from placement.compiler.plan import Run, nbytes
from placement.cost.memory import Kind, changes, peaks
from placement.ir.graph import Role
from placement.mxnet.executor.model import SymbolModel
from placement.runtime.executables import as_compiled, compile_runs
from placement.tags import GroupMap
from tests.report.nets import TWO_GPUS, mlp

MIB = 2**20


def plan_of(net, shape, group2ctx=None, grad_req=None, options=None):
    groups = GroupMap(group2ctx, None)
    return SymbolModel(net, groups, {"data": shape}, None, grad_req, options).main_program().plan()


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
    # The last step's output is there as well.
    assert +peak(plan) == {Kind.INPUTS: MIB, Kind.ACTIVATIONS: 2 * MIB}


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
    ports = [port for port in plan.inputs if port.value in plan.used or port.role is Role.DATA]
    assert held.total() == nbytes({port.value for port in (*ports, *plan.outputs)})
    assert held[pl.gpu(1), Kind.COPIES] == 0


def test_a_copy_takes_memory_on_its_destination():
    plan = plan_of(mlp(), (64, 784), TWO_GPUS, "null")
    assert peaks(plan)[pl.gpu(1)][Kind.COPIES] == 64 * 128 * 4


def pooled(net):
    net = pl.sym.Convolution(net, num_filter=16, kernel=(3, 3), pad=(1, 1)).relu()
    return pl.sym.Pooling(net, kernel=(2, 2), stride=(2, 2), pool_type="max")


@pytest.mark.parametrize("grad_req", [None, "null"])
@pytest.mark.parametrize(("layer", "shape"), [(dense, (2048, 256)), (pooled, (32, 3, 32, 32))])
def test_the_estimated_peak_is_near_that_with_xlas_own_temporaries(layer, shape, grad_req):
    plan = plan_of(pl.sym.MakeLoss(chain(layer, 3)), shape, grad_req=grad_req)
    compiled = as_compiled(plan, compile_runs(run for run in plan.step if isinstance(run, Run)))
    assert peak(plan).total() == pytest.approx(peak(compiled).total(), rel=0.3)


def test_a_patch_embeddings_gradient_takes_about_the_scratch_that_xla_gives_it():
    net = pl.sym.Convolution(pl.sym.var("data"), num_filter=8, kernel=(16, 16), stride=(16, 16))
    report = pl.cost_report(pl.sym.MakeLoss(net), {"data": (4, 3, 64, 64)})
    ours, xlas = (
        r.to_dict()["devices"]["cpu(0)"]["peak_bytes"] for r in (report, report.compiled())
    )
    assert 0.5 < ours / xlas < 2
