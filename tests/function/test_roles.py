"""Roles and batch axes: as declared, as guessed, and the law that names decide nothing."""

import random

import jax
import jax.numpy as jnp
import optax
import pytest

import placement as pl
from placement.function.jit import trace_of
from tests.function.checks import GROUPS, assert_same, check, group, homes, numbers, routes

W, X = {"u": numbers(4, 5), "v": numbers(5, 4)}, numbers(6, 4)
HALVES = pl.Options(microbatches=2)
ADAM = optax.adam(0.1)


def net(w, x):
    with group("a"):
        hidden = jnp.tanh(x @ w["u"])
    with group("b"):
        return hidden @ w["v"]


def roles_of(placed, *args):
    """The roles that each argument's leaves have."""
    found = {}
    for port in trace_of(placed, args).graph.inputs:
        found.setdefault(port.name.partition("/")[0], set()).add(str(port.role))
    return {name: " ".join(sorted(roles)) for name, roles in found.items()}


def assumed(report):
    return [f["message"] for f in report.to_dict()["findings"] if f["kind"] == "assumed_roles"]


def weighted(x, weights):
    with group("a"):
        hidden = x.sum(1) * weights
    with group("b"):
        return (hidden * weights).sum()


def test_an_argument_with_the_batchs_rows_is_data_whatever_its_name():
    assert routes(check(weighted, X, numbers(6))) == [(1, 2, (6,))] * 2
    by_product = pl.jit(lambda x, weights: weights @ x.sum(1))
    assert roles_of(by_product, X, numbers(6)) == {"x": "data", "weights": "data"}


def test_a_weight_that_is_as_long_as_the_batch_by_chance_stays_frozen():
    placed = pl.jit(lambda x, weights, bias_param: x @ weights + bias_param)
    roles = roles_of(placed, numbers(4, 4), numbers(4, 4), numbers(4))
    assert roles == {"x": "data", "weights": "frozen", "bias_param": "frozen"}


@pytest.mark.parametrize("rows", [4, 6])
@pytest.mark.parametrize(
    "fn",
    [
        lambda params, x: x["x"] + jnp.tanh(x["x"] @ params[0]) @ params[1],
        lambda params, x: {"x": jnp.tanh(x["x"] @ params[0]) @ params[1]},
    ],
    ids=["residual", "same keys"],
)
def test_a_result_that_looks_like_the_batch_does_not_make_it_state(fn, rows):
    arguments = [numbers(4, 4)] * 2, {"x": numbers(rows, 4)}
    tags = {"params/0": "a", "params/1": "b"}
    transfers = check(fn, *arguments, tags=tags, options=HALVES)
    assert {route[:2] for route in routes(transfers)} == {(1, 2)}
    assert roles_of(pl.jit(fn), *arguments) == {"params": "frozen", "x": "data"}


def test_the_batch_is_told_from_a_lone_weight_of_its_shape():
    placed = pl.jit(lambda w, x: x + jnp.tanh(x @ w))
    assert next(iter(trace_of(placed, [numbers(4, 4)] * 2).batch)).name == "x"


def test_a_model_that_is_only_applied_is_frozen():
    placed = pl.value_and_grad(lambda lora, base, x: net(base, x @ lora).sum(), GROUPS)
    arguments = numbers(4, 4), W, X
    assert roles_of(placed, *arguments) == {"lora": "parameter", "base": "frozen", "x": "data"}
    held = placed.report(*arguments).to_dict()["devices"]["cpu(2)"]["peak_bytes_by_kind"]
    assert (held["parameters"], held["inputs"]) == (W["v"].nbytes, 0)


def train(w, state, x):
    updates, state = ADAM.update(jax.grad(lambda w: net(w, x).sum())(w), state)
    return optax.apply_updates(w, updates), state


def test_gradients_that_are_not_returned_count_as_gradients():
    w = {name: jax.ShapeDtypeStruct((256, 256), "float32") for name in W}
    step = pl.jit(train, options=HALVES, donate_argnums=(0, 1))
    report = step.report(w, jax.eval_shape(ADAM.init, w), numbers(2, 256)).to_dict()
    assert report["devices"]["cpu(0)"]["peak_bytes_by_kind"]["gradients"] >= 2 * 256 * 256 * 4


def test_each_of_two_gradients_has_its_own_update():
    def step(critic, critic_state, maker, maker_state, x):
        def score(critic, maker):
            return net(critic, net(maker, x)).mean()

        updates, critic_state = ADAM.update(jax.grad(score)(critic, maker), critic_state)
        critic = optax.apply_updates(critic, updates)
        updates, maker_state = ADAM.update(jax.grad(score, 1)(critic, maker), maker_state)
        return critic, critic_state, optax.apply_updates(maker, updates), maker_state

    arguments = W, ADAM.init(W), W, ADAM.init(W), X
    placed = pl.jit(step, GROUPS)
    assert list(roles_of(placed, *arguments).values()) == ["parameter", "optimizer"] * 2 + ["data"]
    critic, (state, _), *_ = placed.place(*arguments)
    assert homes(state.mu) == homes(state.nu) == homes(critic)
    crossing = {shape for *_, shape in routes(check(step, *arguments))}
    assert crossing <= {(6, 5), (6, 4), ()}


def test_the_report_says_what_it_assumed():
    arguments = W, ADAM.init(W), X

    def messages(**roles):
        return assumed(pl.jit(train, GROUPS, roles=roles).report(*arguments))

    assert "parameter for 'w'; optimizer for 'state'; data for 'x'." in messages()[0]
    assert (
        "assumed: parameter for 'w/v'."
        in messages(**{"w/u": "parameter", "state": "optimizer", "x": "data"})[0]
    )
    assert messages(w="parameter", state="optimizer", x="data") == []


def test_a_symbols_roles_are_assumed_unless_a_module_knows_them():
    symbol = pl.sym.FullyConnected(pl.sym.var("my_weight"), num_hidden=2, name="fc")
    (message,) = assumed(pl.cost_report(symbol, {"my_weight": (6, 4)}))
    assert "parameter for 'my_weight', 'fc_weight', 'fc_bias'" in message
    module = pl.mod.Module(symbol, data_names=["my_weight"], label_names=[])
    module.bind([("my_weight", (6, 4))])
    assert assumed(module.report()) == []
    assert module.report().to_dict()["devices"]["cpu(0)"]["parameter_bytes"] == (8 + 2) * 4


def test_declared_roles_overrule_the_guesses_and_reach_an_outer_function():
    inner = pl.jit(weighted, GROUPS, roles={"weights": "frozen"})
    for placed in (inner, pl.jit(lambda x, weights: inner(x, weights))):
        assert routes(placed.report(X, numbers(6)).to_dict()["transfers"]) == [(1, 2, (6,))]
        assert placed.report(X, numbers(6)).to_dict()["totals"]["bytes"] == 6 * 4
    with pytest.raises(pl.PlacementError, match="roles disagree"):
        pl.jit(inner, roles={"weights": "data"})(X, numbers(6))


@pytest.mark.parametrize("role", ["data", "parameter", "frozen", "state", "optimizer"])
def test_no_role_changes_the_answer(role):
    check(weighted, X, numbers(6), roles={"weights": role}, options=HALVES)
    check(train, W, ADAM.init(W), X, roles={"w": role, "state": role})


def test_a_frozen_twin_is_not_what_the_result_replaces():
    def step(teacher, student, x):
        gradients = jax.grad(lambda w: jnp.square(net(w, x) - net(teacher, x)).sum())(student)
        return jax.tree.map(jnp.subtract, student, gradients)

    placed = pl.jit(step, GROUPS, roles={"teacher": "frozen"})
    assert roles_of(placed, W, W, X) == {"teacher": "frozen", "student": "parameter", "x": "data"}


@pytest.mark.parametrize(
    ("axes", "part"),
    [({"x": 1}, (4, 2)), ({"x": -2}, (2, 4)), ({"table": None}, (2, 4)), ({"table": 0}, (4, 2))],
)
def test_declared_batch_axes_decide_what_is_split(axes, part):
    def fn(table, x):
        with group("a"):
            x = x * table
        with group("b"):
            return jnp.sin(x)

    transfers = check(fn, numbers(4), numbers(4, 4), batch_axes=axes, options=HALVES)
    assert routes(transfers) == [(1, 2, part)] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"roles": {"wu": "frozen"}}, r"'wu' in roles matches no.*'w/u'"),
        ({"roles": {"w": "params"}}, "Did you mean 'parameter'"),
        ({"roles": ["w"]}, "patterns mapped to roles"),
        ({"batch_axes": {"y": 0}}, "'y' in batch_axes matches no"),
        ({"batch_axes": {"x": 2}}, r"axis 2.*'x' has the shape \(6, 4\)"),
        ({"batch_axes": {"x": "0"}}, "axes or None"),
        ({"batch_axes": {"x": 0, "v": 0}}, "'x' has 6 along axis 0; 'w/v' has 5"),
        ({"batch_axes": {"x": None}, "options": HALVES}, "no input has a batch"),
    ],
)
def test_mistakes(settings, message):
    for place in (pl.jit, pl.value_and_grad):
        with pytest.raises(pl.PlacementError, match=message):
            place(lambda w, x: net(w, x).sum(), GROUPS, **settings)(W, X)


NAMES = "params weights model variables batch data inputs state x label sample_weights".split()
SOURCE = """
def {0}({1}, {2}, {3}, {4}):
    def {5}(w):
        hidden = net(dict(u=w["{6}"], v=w["{7}"]), {3} * {4}[:, None])
        return {3} + net(dict(zip("uv", {2})), hidden) * {4}[:, None]
    if not TRAINS:
        return {{"{6}": {5}({1})}}
    gradients = jax.grad(lambda w: jnp.square({5}(w)).mean())({1})
    return jax.tree.map(jnp.subtract, {1}, gradients)
"""


def renamed(seed, trains):
    """One function under names that invite wrong guesses, its arguments, and their roles."""
    names = random.Random(seed).sample(NAMES, 8)
    scope = {"jax": jax, "jnp": jnp, "net": net, "TRAINS": trains}
    exec(SOURCE.format(*names), scope)
    arguments = dict(zip(names[6:], W.values(), strict=True)), list(W.values()), X, numbers(6)
    roles = {f"{names[1]}/*": "parameter" if trains else "frozen"}
    roles |= {f"{names[2]}/*": "frozen", names[3]: "data", names[4]: "data"}
    return scope[names[0]], arguments, roles, names[6:]


def figures(report):
    """All of a report but what has names in it."""
    whole = report.to_dict()
    kinds = sorted(finding["kind"] for finding in whole["findings"])
    return whole["devices"], whole["totals"], routes(whole["transfers"]), kinds


@pytest.mark.parametrize("trains", [False, True])
def test_renaming_changes_no_value_and_with_roles_no_byte(trains):
    reports, results = [], []
    for seed in range(12):
        fn, arguments, roles, keys = renamed(seed, trains)
        reports.append(figures(pl.jit(fn, GROUPS, options=HALVES, roles=roles).report(*arguments)))
        if seed < 4:
            result = pl.jit(fn, GROUPS, options=HALVES)(*arguments)
            results.append([result[key] for key in keys if key in result])
    assert all(report == reports[0] for report in reports)
    for result in results:
        assert_same(result, results[0])


def test_a_parameter_that_the_loss_leaves_out_is_still_a_parameter():
    optimizer = optax.adamw(0.1)

    def step(held, x):
        gradients = jax.grad(lambda w: net(w, x).sum())(held["w"])
        updates, state = optimizer.update(gradients, held["state"], held["w"])
        return {"w": optax.apply_updates(held["w"], updates), "state": state}

    w = {**W, "spare": {"kernel": numbers(3, 3)}}
    (message,) = assumed(pl.jit(step, GROUPS).report({"w": w, "state": optimizer.init(w)}, X))
    assert "parameter for 'held/w';" in message
    assert "optimizer for 'held/state';" in message
