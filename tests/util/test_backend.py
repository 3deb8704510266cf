"""How JAX's devices are set up, which happens once, so each test is a process."""

import os
import subprocess
import sys
import textwrap

import pytest

import placement as pl
from placement.util import backend
from tests.paths import ROOT

PRELUDE = """
import jax
import placement as pl

def refusal(ctx):
    try:
        pl.sym.Variable("x").simple_bind(ctx, x=(1,))
    except pl.PlacementError as error:
        return str(error)
    return "bound"
"""


def run(script, prelude=PRELUDE, **variables):
    """The lines that the script prints, on a machine with only CPUs and these settings."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("JAX_", "XLA_", "PLACEMENT_"))
    }
    result = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(script)],
        env={**inherited, "JAX_PLATFORMS": "cpu", **variables},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_importing_changes_nothing_and_a_report_starts_no_backend():
    script = """
        import os, jax
        before = dict(jax.config.values), dict(os.environ)
        import placement as pl
        print(before == ({name: jax.config.values[name] for name in before[0]}, dict(os.environ)))
        net = pl.sym.FullyConnected(pl.sym.Variable("data"), num_hidden=2)
        str(pl.cost_report(net, {"data": (2, 3)}, ctx=pl.gpu(3)))
        jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once it has started.
        print(len(jax.devices()))
    """
    assert run(script, prelude="") == ["True", "3"]


def test_too_few_cpu_devices_gives_the_line_that_mends_it():
    problem, fix = run("jax.devices(); print(refusal(pl.cpu(1)))")
    assert "cpu(1) needs 2 CPU devices, but JAX has started with 1" in problem
    assert run(f"{fix.strip()}; jax.devices(); print(refusal(pl.cpu(7)))") == ["bound"]


def test_the_users_own_count_is_kept_and_a_missing_gpu_lists_what_exists():
    (message,) = run(
        "print(refusal(pl.gpu(0)))", XLA_FLAGS="--xla_force_host_platform_device_count=3"
    )
    assert "no gpu(0) here; JAX sees cpu(0) to cpu(2)." in message
    assert "PLACEMENT_GPUS_ON_CPU=1" in message


def test_the_switch_runs_a_gpu_script_on_devices_of_their_own():
    script = """
        from tests.mxnet.executor.helpers import mlp
        from tests.transfers import assert_reported, logged_transfers
        group2ctx = {"front": pl.cpu(0), "back": pl.gpu(0)}
        executor = mlp().simple_bind(pl.gpu(7), group2ctx=group2ctx, data=(2, 3))
        with logged_transfers() as logged:
            (output,) = executor.forward_backward()
        assert_reported(executor.report().to_dict(), logged)
        print([copy.dst for copy in logged], output.context, output.asnumpy().sum())
        print(refusal(pl.gpu(7)))
        print(refusal(pl.cpu(8)))
    """
    step, last_gpu, taken_cpu = run(script, PLACEMENT_GPUS_ON_CPU="1")
    assert (step, last_gpu) == ("['gpu(0)', 'cpu(0)'] gpu(0) 2.0", "bound")
    assert "cpu(8) stands in for gpu(0)" in taken_cpu


def test_a_gpu_that_fails_to_start_shows_its_cause_every_time():
    script = """
        import jax.extend.backend
        def start():
            raise RuntimeError("the driver is too old")
        jax.extend.backend.register_backend_factory("rocm", start, fail_quietly=False)
        print(refusal(pl.gpu(0)), refusal(pl.gpu(0)), sep="\\n")
    """
    messages = run(script, JAX_PLATFORMS="cpu,rocm")
    assert ["the driver is too old" in message for message in messages] == [True, True]


def test_with_no_cpu_backend_the_error_names_the_setting(monkeypatch):
    monkeypatch.setattr(backend, "_owned", lambda kind, process: [])
    with pytest.raises(pl.PlacementError, match="JAX_PLATFORMS=cuda,cpu"):
        backend.find("cpu", 0, 0)


def test_a_jax_without_a_private_name_is_named_with_the_versions_that_work():
    script = """
        import jax._src.api_util
        del jax._src.api_util.InternalFloatingPointError
        try:
            import placement
        except ImportError as error:
            print(error)
    """
    (message,) = run(script, prelude="")
    assert "InternalFloatingPointError" in message and 'pip install "jax>=0.10.2,' in message


def test_cpus_that_are_numbered_as_another_process_are_refused(monkeypatch):
    monkeypatch.setattr("jax.process_index", lambda backend=None: 0 if backend else 3)
    with pytest.raises(pl.PlacementError, match=r"those of process 0.*process_id=3"):
        backend._owned.__wrapped__("cpu", 0)
