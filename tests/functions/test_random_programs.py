import jax
from hypothesis import given, settings

from tests.functions.checks import GROUPS, check
from tests.random_programs import arguments, programs


@settings(max_examples=20)
@given(programs(GROUPS))
def test_values_gradients_and_transfers(program):
    check(jax.value_and_grad(program.loss, argnums=(0, 1)), *arguments())
