"""Predicted and measured timelines, as Chrome traces."""

import itertools
import json
import threading
from collections import defaultdict
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import placement as pl
from placement.cli.main import main
from placement.runtime.recorder import Recorder
from tests.report.nets import mlp, mlp_report
from tests.report.pages import chain, chain_report

TWO_CPUS = {"g0": pl.cpu(0), "g1": pl.cpu(1)}


def tracks_of(trace):
    """The slices by their track's name, once checked to be JSON and never to overlap."""
    events = json.loads(json.dumps(trace, allow_nan=False))["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            assert event["ts"] >= 0 and event["dur"] >= 0
            tracks[names[event["tid"]]].append(event)
    for slices in tracks.values():
        for earlier, later in itertools.pairwise(slices):
            assert end_of(earlier) <= later["ts"] + 1e-6
            # Perfetto truncates each figure to nanoseconds, and allows no overlap at all.
            assert int(earlier["ts"] * 1e3) + int(earlier["dur"] * 1e3) <= int(later["ts"] * 1e3)
    return dict(tracks)


def end_of(event):
    return event["ts"] + event["dur"]


def names_of(trace):
    return {name: [each["name"] for each in own] for name, own in tracks_of(trace).items()}


def bound(**options):
    # The activations are large enough to be donated.
    exe = chain([256, 256]).simple_bind(
        pl.cpu(0), group2ctx=TWO_CPUS, options=pl.Options(**options), data=(256, 16)
    )
    generator = np.random.default_rng(0)
    for name, array in exe.arg_dict.items():
        array[:] = generator.random(array.shape) * (0 if "label" in name else 0.01)
    return exe


def test_the_predicted_trace_has_the_reports_figures():
    report = chain_report(3, 3, options=pl.Options(microbatches=2))
    figures, tracks = report.to_dict(), tracks_of(report.to_trace())
    slices = list(itertools.chain(*tracks.values()))
    step = figures["step_seconds"] * 1e6
    assert max(map(end_of, slices)) == pytest.approx(step, abs=0.01)
    assert sum(s["dur"] for s in slices if s["args"]["critical"]) == pytest.approx(step, abs=0.1)
    moved = sum(each["args"]["bytes"] for each in slices if each["cat"] == "copy")
    assert moved == figures["totals"]["bytes"]
    for name, load in figures["devices"].items():
        busy = sum(each["dur"] for each in tracks[name])
        assert busy == pytest.approx(load["busy_share"] * step, abs=0.1)
    assert {each["args"].get("microbatch") for each in tracks["gpu(1)"]} >= {0, 1}


def test_the_command_prints_the_trace(tmp_path, capsys):
    mlp().save(tmp_path / "net-symbol.json")
    placed = ["--shape", "data=64,784", "--map", "front=gpu:0", "--map", "back=gpu:1"]
    assert main(["report", str(tmp_path / "net-symbol.json"), *placed, "--format", "trace"]) == 0
    assert json.loads(capsys.readouterr().out) == mlp_report().to_trace()


@pytest.mark.parametrize("microbatches", [1, 4])
def test_a_recorded_step_has_the_predicted_slices_and_the_usual_results(microbatches):
    exe = bound(microbatches=microbatches)
    with pl.Recording() as recording:
        exe.forward_backward()
    recorded = exe.grad_dict["fc0_weight"].asnumpy()
    exe.grad_dict["fc0_weight"][:] = 0
    exe.forward_backward()
    assert recorded.any()
    np.testing.assert_array_equal(exe.grad_dict["fc0_weight"].asnumpy(), recorded)

    predicted = names_of(exe.report().to_trace())
    predicted["host"].remove("enter the step")
    assert names_of(recording.to_trace()) == predicted
    tracks = tracks_of(recording.to_trace())
    assert end_of(tracks["cpu(0)"][0]) <= tracks["cpu(0) -> cpu(1)"][0]["ts"] + 1e-6
    assert end_of(tracks["cpu(1) -> cpu(0)"][-1]) <= end_of(tracks["cpu(0)"][-1]) + 1e-6


def test_a_slice_ends_when_its_result_is_ready_and_the_host_does_not_wait(monkeypatch):
    gate, watch = threading.Event(), Recorder._watch
    held = SimpleNamespace(is_ready=gate.is_set, block_until_ready=lambda: gate.wait(30))
    monkeypatch.setattr(Recorder, "_watch", lambda self, _, *rest: watch(self, held, *rest))
    exe = bound()
    with pl.Recording() as recording:
        exe.forward_backward()
        gate.set()
    tracks = tracks_of(recording.to_trace())
    assert end_of(tracks["cpu(0)"][0]) > end_of(tracks["host"][-1])


def test_steps_that_donate_their_state_are_recorded_in_turn():
    def step(a, b):
        with pl.AttrScope(ctx_group="g0"):
            a = a @ a
        with pl.AttrScope(ctx_group="g1"):
            return a, b + a

    placed = pl.jit(step, group2ctx=TWO_CPUS, donate_argnums=(0, 1))
    first = state = placed.place(jnp.eye(256), jnp.zeros((256, 256)))
    with pl.Recording() as recording:
        for _ in range(3):
            state = placed(*state)
    np.testing.assert_array_equal(state[1], 3 * np.eye(256))
    assert first[1].is_deleted()
    counts = {name: len(own) for name, own in tracks_of(recording.to_trace()).items()}
    assert (counts["cpu(0)"], counts["cpu(0) -> cpu(1)"], counts["cpu(1)"]) == (3, 3, 3)


def test_a_copy_that_is_kept_is_recorded_once():
    with pl.AttrScope(ctx_group="g0"):
        weight = pl.sym.Variable("fc_weight")
    with pl.AttrScope(ctx_group="g1"):
        net = pl.sym.FullyConnected(pl.sym.Variable("data"), weight, num_hidden=4, name="fc")
    exe = net.simple_bind(pl.cpu(1), group2ctx=TWO_CPUS, grad_req="null", data=(2, 3))
    with pl.Recording() as recording:
        exe.forward()
        exe.forward()
    names = names_of(recording.to_trace())
    assert names["cpu(0) -> cpu(1)"] == ["copy fc_weight"]
    assert names["cpu(1)"] == ["forward: fc"] * 2


def test_a_recording_ends_with_its_block_even_after_an_error():
    exe, threads = bound(), set(threading.enumerate())
    with pytest.raises(ZeroDivisionError), pl.Recording() as recording:
        exe.forward_backward()
        raise ZeroDivisionError
    trace = recording.to_trace()
    exe.forward_backward()
    assert recording.to_trace() == trace
    assert set(threading.enumerate()) <= threads


def test_misuse_is_explained():
    with pl.Recording() as recording, pytest.raises(pl.PlacementError, match="already in progress"):
        pl.Recording().__enter__()
    with pytest.raises(pl.PlacementError, match="Nothing was recorded"):
        recording.to_trace()


def test_stages_of_meshes_and_replicas_have_short_tracks_whose_slices_never_overlap():
    gpus = [pl.gpu(number) for number in range(16)]
    places = {"front": pl.Mesh(gpus[:8], fsdp=2, model=4), "back": gpus[8:]}
    tracks = tracks_of(mlp_report(group2ctx=places, options=pl.Options(microbatches=4)).to_trace())
    assert {"gpu(0..7)", "gpu(0..7) -> gpu(8)", "among gpu(8..15)"} <= set(tracks)
