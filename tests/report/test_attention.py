import jax
import jax.numpy as jnp
import pytest

import placement as pl
from placement.models import decoder
from placement.models.config import Config
from tests.cost.machines import findings

SMALL = Config(2, 256, 512, 4, 2, 64, 512, dtype="bfloat16")


def advice(config, length, device=pl.gpu, topology=None):
    tokens = jax.ShapeDtypeStruct((2, length), jnp.int32)
    placed = pl.value_and_grad(lambda *given: decoder.loss(config, *given), ctx=device(0))
    report = placed.report(decoder.shapes(config), tokens, tokens)
    found = (report.on(topology) if topology else report).to_dict()["findings"]
    return [each["message"] for each in found if each["kind"] == "plain_attention"]


def test_fused_attention_is_suggested_where_the_scores_dominate():
    (message,) = advice(SMALL, 4096)
    # Two layers, two rows and four heads, in float32.
    assert f"at least {2 * 2 * 4 * 4096**2 * 4 / 2**30:.2f} GiB on gpu(0)" in message
    assert 'implementation="cudnn"' in message


@pytest.mark.parametrize(
    "case", [(SMALL, 32), (SMALL.but(attention="cudnn"), 4096), (SMALL, 4096, pl.cpu)]
)
def test_it_is_not_for_short_texts_or_fused_attention_or_cpus(case):
    assert advice(*case) == []


@pytest.mark.parametrize(
    ("config", "topology", "reason"),
    [(SMALL, "v100-nvlink", "too old"), (SMALL.but(head_width=20), None, "heads 20 wide")],
)
def test_cudnn_is_not_advised_where_it_has_no_kernel(config, topology, reason):
    (message,) = advice(config, 4096, topology=topology)
    assert reason in message and "implementation=" not in message


def test_a_symbol_is_not_told_to_call_jax():
    data = pl.sym.Variable("data")
    net = pl.sym.batch_dot(pl.sym.softmax(pl.sym.batch_dot(data, data, transpose_b=True)), data)
    report = pl.cost_report(net, {"data": (2, 4096, 64)}, ctx=pl.gpu(0))
    message = findings(report)["plain_attention"]
    assert "a symbol has no operator" in message and "jax" not in message
