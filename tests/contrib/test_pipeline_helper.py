import functools
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement as pl
from tests.libraries import nnx_or_skip
from tests.paths import ROOT


def helper(count=4):
    return pl.PipelineHelper([pl.gpu(i) for i in range(count)])


def numbers(placed):
    tags, group2ctx = placed
    assert set(group2ctx) == set(tags)
    return [group2ctx[tag].device_id for tag in tags]


class Opaque:
    def __call__(self, x):
        return x


class Exempt(list):
    model_parallel_exempt = True


jax.tree_util.register_pytree_node(Exempt, lambda x: (list(x), None), lambda _, x: Exempt(x))


@pytest.mark.parametrize(
    ("count", "expected"), [(8, [2, 2, 2, 2]), (12, [3, 3, 3, 3]), (5, [2, 1, 1, 1]), (2, [1, 1])]
)
def test_equal_layers_are_dealt_evenly_and_in_order(count, expected):
    devices = numbers(helper().make_parallel([{"w": np.zeros((3, 3))}] * count))
    assert devices == sorted(devices)
    assert Counter(devices) == dict(enumerate(expected))


def test_costs_can_be_numbers_shapes_or_a_function():
    sizes = [6, 1, 2, 3]
    shapes = [{"w": jax.ShapeDtypeStruct((size, 2), jnp.float32), "act": abs} for size in sizes]
    for layers in (sizes, np.array(sizes), shapes, [pl.nd.zeros(size) for size in sizes]):
        assert numbers(helper(2).make_parallel(layers)) == [0, 1, 1, 1]
    assert numbers(helper(2).make_parallel(["a", "b", "c", "ddd"], cost=len)) == [0, 0, 0, 1]
    assert numbers(helper(2).make_parallel(sizes, cost=jnp.float32)) == [0, 1, 1, 1]
    assert numbers(helper(2).make_parallel([jax.nn.relu, jnp.tanh, {}])) == [0, 0, 0]


def test_equinox_and_flax_modules():
    eqx = pytest.importorskip("equinox")
    shapes, key = [(8, 8), (8, 2), (2, 8), (8, 2)], jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.Linear(*shape, key=key) for shape in shapes])
    assert numbers(helper(2).make_parallel(model)) == [0, 1, 1, 1]
    nnx = nnx_or_skip()
    layers = [nnx.Linear(*shape, rngs=nnx.Rngs(0)) for shape in shapes]
    assert numbers(helper(2).make_parallel(layers)) == [0, 1, 1, 1]
    layers[-1].model_parallel_exempt = True
    assert numbers(helper(2).make_parallel(layers)) == [0, 1, 1, 0]


def test_lists_of_one_model_balance_each_other():
    shared = helper()
    assert numbers(shared.make_parallel([1, 1])) == [0, 1]
    assert numbers(shared.make_parallel([1, 1])) == [2, 3]


def test_a_device_without_layers_is_not_counted():
    shared = helper()
    assert (shared.num_devices, shared.guess_split_size(np.zeros(32))) == (4, 4)
    assert shared.make_parallel([1, 1])[1] == {"stage0": pl.gpu(0), "stage1": pl.gpu(1)}
    assert (shared.num_devices, shared.guess_split_size(np.zeros(32))) == (2, 8)


def test_exempt_layers_stay_on_the_first_device_and_weigh_on_it():
    one = np.zeros(1)
    assert numbers(helper(2).make_parallel(Exempt([1, 1, 1]))) == [0, 0, 0]
    assert numbers(helper(2).make_parallel([one] * 4 + [Exempt([one, one])])) == [0, 1, 1, 1, 0]
    assert numbers(helper(2).make_parallel([1, 1, 1, 1, 2], exempt=[-1])) == [0, 1, 1, 1, 0]


@pytest.mark.parametrize("home", [1, 3])
def test_an_exempt_layer_stays_where_its_arrays_were_put(home):
    shared = pl.PipelineHelper([pl.cpu(0), pl.cpu(1)])
    for weight in (pl.nd.zeros(2, pl.cpu(home)), shared.chunk_to(np.zeros(2), pl.cpu(home))):
        assert numbers(shared.make_parallel([weight, 5, 5], exempt=[0])) == [home, 0, 1]


def test_guessed_sizes():
    assert helper().guess_split_size(np.zeros((129, 2))) == 16
    assert helper().guess_split_size(np.zeros((3, 2))) == 1
    assert helper().guess_split_size(np.zeros(129), num_devices=1) == 129
    assert helper().guess_split_size({"x": (np.zeros((2, 64)),)}, dim=1) == 8


def test_chunk_sizes():
    assert [len(chunk) for chunk in helper().split(np.zeros(32), 17)] == [17, 15]
    assert [len(chunk) for chunk in helper().split(np.zeros(129))] == [15] * 3 + [14] * 6


@pytest.mark.parametrize("make", [np.asarray, jnp.asarray, pl.nd.array])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_join_undoes_split(make, dim):
    values = np.arange(25, dtype=np.float32).reshape(5, 5)
    item = {"x": make(values), "state": ([make(-values)], {}, None)}
    chunks = helper().split(item, 2, dim)
    assert [chunk["state"][0][0].shape[dim] for chunk in chunks] == [2, 2, 1]
    joined = pl.PipelineHelper.join(chunks, dim)
    assert type(joined["x"]) is type(item["x"])
    jax.tree.map(np.testing.assert_array_equal, joined, item)


def test_work_items_go_by_diagonals():
    shared = helper(3)
    tags, _ = shared.make_parallel([2, 1, 1, 2])
    items = list(shared.schedule_work_items(tags, ["a", "b"]))
    assert [(i.chunk_idx, i.layer_nos, i.next_device.device_id) for i in items] == [
        (0, [0], 1),
        (0, [1, 2], 2),
        (1, [0], 1),
        (0, [3], 0),
        (1, [1, 2], 2),
        (1, [3], 0),
    ]
    assert list(shared.schedule_work_items(tags, [])) == []


ROWS = np.zeros((4, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h: pl.PipelineHelper([]), "one or more different contexts"),
        (lambda h: pl.PipelineHelper([pl.cpu(0)] * 2), "one or more different contexts"),
        (lambda h: pl.PipelineHelper(pl.cpu(0)), "devices is a Context; expected a list"),
        (lambda h: h.make_parallel({"a": 1}), "layers is a dict"),
        (lambda h: h.make_parallel([1, -1]), "cost of layers[1] is -1"),
        (lambda h: h.make_parallel([1], cost=lambda _: np.nan), "cost of layers[0] is nan"),
        (lambda h: h.make_parallel([1], cost=[1]), "expected a function of a layer"),
        (lambda h: h.make_parallel([object()]), "cannot be worked out"),
        (lambda h: h.make_parallel([[Opaque(), Opaque()]]), "cannot be worked out"),
        (lambda h: h.make_parallel([functools.partial(jnp.dot, ROWS)]), "cannot be worked out"),
        (lambda h: h.make_parallel([1], exempt=[1]), "exempt has 1"),
        (
            lambda h: h.make_parallel([[pl.nd.ones(1, pl.cpu(i)) for i in (0, 1)]], exempt=[0]),
            "no one device to stay on",
        ),
        (lambda h: h.split({"x": ROWS, "y": ROWS[:3]}), "item['x'] has 4 and item['y'] has 3"),
        (lambda h: h.guess_split_size((ROWS, ROWS[:3])), "item[0] has 4 and item[1] has 3"),
        (lambda h: h.split((ROWS, "text")), "item[1] is a str"),
        (lambda h: h.split(ROWS, dim=2), "has no axis 2"),
        (lambda h: h.split(ROWS, 0), "split_size is 0"),
        (lambda h: h.split({}), "item has no rows"),
        (lambda h: h.join([]), "no chunks"),
        (lambda h: h.join([(ROWS,), {"x": ROWS}]), "items[1] has the form"),
        (lambda h: h.join([ROWS, ROWS.astype(np.int32)]), "items[1] is int32 (4, 2)"),
        (lambda h: h.join([ROWS, ROWS.T]), "only in length on axis 0"),
        (lambda h: h.schedule_work_items(["stage0"], [ROWS]), "tags[0] is 'stage0'"),
        (lambda h: h.schedule_work_items([], 3), "chunks is 3"),
    ],
)
def test_mistakes_are_named_and_leave_the_helper_as_it_was(call, message):
    shared = helper(2)
    with pytest.raises(pl.PlacementError, match=re.escape(message)):
        call(shared)
    assert numbers(shared.make_parallel([1, 1, 1])) == [0, 0, 1]


def test_the_page_runs_and_its_model_is_placed():
    page = (ROOT / "docs" / "layer-lists.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert [pl.Context(device) for device in names["y"].devices()] == [pl.cpu(1)]
    assert len(names["chunks"]) == 4


def test_split_can_be_called_on_the_class():
    rows = np.arange(32)
    assert [len(chunk) for chunk in pl.PipelineHelper.split(rows, 17)] == [17, 15]
    assert pl.PipelineHelper.guess_split_size(np.arange(129), 4) == 16


def test_a_partial_function_costs_nothing():
    gelu = functools.partial(jax.nn.gelu, approximate=False)
    placed = numbers(helper(2).make_parallel([1, gelu, gelu, gelu, 1, 2]))
    assert placed == [0, 0, 0, 0, 0, 1]


def test_chunks_on_several_devices_are_joined_on_the_first():
    chunks = [pl.PipelineHelper.chunk_to(ROWS, pl.cpu(number)) for number in (2, 1)]
    joined = pl.PipelineHelper.join(chunks)
    assert pl.Context(joined.device) == pl.cpu(2)
    np.testing.assert_array_equal(joined, np.concatenate([ROWS, ROWS]))


def test_a_chunk_does_not_change_with_its_numpy_array():
    # JAX shares the memory of an array that starts on a 64-byte boundary.
    memory = np.zeros(128, np.float32)
    array = memory[-memory.ctypes.data % 64 // 4 :][:64]
    chunk = pl.PipelineHelper.chunk_to(array, pl.cpu(0))
    memory += 1
    assert not chunk.any()
