import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import placement as pl

# Naming a context reserves the CPU devices, before any test can start JAX with one.
pl.cpu(0)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture
def real_models():
    """The folder of other people's model files, which are not part of this project."""
    folder = os.environ.get("PLACEMENT_TEST_MODELS")
    if not folder:
        pytest.skip("PLACEMENT_TEST_MODELS is not set")
    return Path(folder)
