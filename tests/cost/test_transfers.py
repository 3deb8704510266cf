import numpy as np

import placement as pl
from placement.compiler.plan import Copy
from placement.cost.transfers import tally
from placement.ir.graph import Phase, TensorType, Value


def test_copies_of_one_tensor_may_arrive_sharded_differently():
    mesh = pl.Mesh([pl.cpu(1), pl.cpu(2)], fsdp=2)
    sent = Value(TensorType((2, 8), np.dtype("float32")), "x")
    received = sent.sharded((("fsdp",), ())), sent.sharded(((), ("fsdp",)))
    copies = [Copy(pl.cpu(0), mesh, (sent,), (each,), Phase.FORWARD) for each in received]
    found = {(each.destination.device_id, each.type.shape, each.times) for each in tally(copies)}
    assert found == {(number, shape, 1) for number in (1, 2) for shape in ((1, 8), (2, 4))}
