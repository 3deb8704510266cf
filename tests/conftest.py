import gc
import os
import signal
import sys
from importlib.metadata import entry_points, version
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import placement as pl
from placement.ir import jax_internals
from placement.util import backend

# The tests compile thousands of small programs and run each about once, so XLA is told not to
# polish machine code, nor to cut a program up for several threads. Only JAX 0.10 has the older
# emitters, which are several times as quick. `XLA_FLAGS= pytest` compiles as users do.
# For a GPU, unpolished code takes longer to assemble than it saves.
if not entry_points(group="jax_plugins"):
    flags = "--xla_backend_optimization_level=0"
    if version("jaxlib").startswith("0.10."):
        flags += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)

# A shell starts its background jobs with Ctrl-C ignored, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Naming a context reserves the CPU devices, before any test can start JAX with one.
pl.cpu(0)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile("fresh", settings.get_profile("seeded"), derandomize=False)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Spare the garbage collector from walking every module and test case again and again,
    and from running at every few operations that JAX traces."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def shared_bytecode(tmp_path_factory):
    """Where Python may not write bytecode, the processes that tests start keep theirs in a scratch
    folder. Otherwise each would compile the whole package again."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.dont_write_bytecode:
            own = tmp_path_factory.getbasetemp()
            common = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
            patch.setenv("PYTHONPYCACHEPREFIX", str(common / "bytecode"))
            patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture
def real_models():
    """The folder of other people's model files, which are not part of this project."""
    folder = os.environ.get("PLACEMENT_TEST_MODELS")
    if not folder:
        pytest.skip("PLACEMENT_TEST_MODELS is not set")
    return Path(folder)


@pytest.fixture
def second_client(monkeypatch):
    """Two GPUs, for which a second CPU client stands in. JAX takes it for another platform."""
    other, owned = list(jax_internals.private_cpus(2)), backend._owned
    monkeypatch.setattr(
        backend, "_owned", lambda kind, p: other if kind == "gpu" else owned(kind, p)
    )
