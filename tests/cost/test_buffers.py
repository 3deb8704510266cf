"""The estimate of scratch memory on GPUs. benchmarks/compiled.py compares it with XLA's."""

import jax
import jax.numpy as jnp
import numpy as np

from placement.cost.buffers import gpu_temporary_bytes
from placement.ir.graph import TensorType
from placement.ir.jax_internals import trace

MIB = 2**20


def scratch(function, *shapes, donated=()):
    types = [TensorType(shape, np.dtype("float32")) for shape in shapes]
    return gpu_temporary_bytes(trace(lambda *arrays: [function(*arrays)], types), donated)


def test_a_reduction_computes_its_operand_on_the_fly():
    assert scratch(lambda x: jnp.exp(x).sum(), (512, 512)) == 0


def test_a_temporary_goes_in_an_output_that_is_not_yet_written():
    def chain(x):
        return x @ x @ x @ x

    assert scratch(chain, (512, 512)) == MIB
    # An output that takes the place of an input is not free while that is being read.
    assert scratch(chain, (512, 512), donated=(0,)) == 2 * MIB


def test_images_are_copied_unless_their_channels_are_last():
    def convolution(*layouts):
        return lambda x, w: jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layouts)

    last, first = convolution("NHWC", "OHWI", "NHWC"), convolution("NCHW", "OHWI", "NCHW")
    assert scratch(last, (16, 32, 32, 16), (16, 3, 3, 16)) == 0
    assert scratch(first, (16, 16, 32, 32), (16, 3, 3, 16)) == MIB


def test_a_scan_holds_its_slice_and_what_the_work_put_off_will_read():
    def function(x, stack, has_aside):
        square = x @ x.T
        aside = jnp.vdot(square[0], square @ x[:, 0]) if has_aside else 0
        return jax.lax.scan(lambda y, w: (y @ w, None), square[0] @ x, stack)[0] + aside

    def mebibytes(has_aside):
        return round(
            scratch(lambda *a: function(*a, has_aside), (512, 1024), (2, 1024, 1024)) / MIB
        )

    assert (mebibytes(False), mebibytes(True)) == (4, 5)
