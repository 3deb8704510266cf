"""Sample array files in every encoding."""

import struct
import zlib
from functools import partial

import mxnet as mx
import numpy as np

from . import casekit
from .publishing import write_json_list


def write_old_params(path, arrays, version, device):
    """The two array layouts from before MXNet 0.12, packed field by field (float32 only)."""
    parts = [struct.pack("<3Q", 0x112, 0, len(arrays))]
    for value in arrays.values():
        if version == 1:
            parts.append(struct.pack(f"<2I{value.ndim}q", 0xF993FAC8, value.ndim, *value.shape))
        else:
            parts.append(struct.pack(f"<I{value.ndim}I", value.ndim, *value.shape))
        parts += [struct.pack("<3i", *device, 0), value.tobytes()]
    parts.append(struct.pack("<Q", len(arrays)))
    parts += [struct.pack("<Q", len(name)) + name.encode() for name in arrays]
    path.write_bytes(b"".join(parts))


def write_formats(seed, folder, sizes):
    rng = np.random.RandomState(zlib.crc32((seed + "/formats").encode()))
    a, b, c = sizes
    index, expected = [], {}

    def values(*shape, dtype="float32"):
        return rng.uniform(0 if dtype == "uint8" else -100, 100, shape).astype(dtype)

    def sample(name, note, content, write=None, ctx=0, np_shape=False):
        path = folder / (name + ".params")
        named = isinstance(content, dict)
        arrays = list(content.values()) if named else content
        with mx.util.np_shape(np_shape):
            if write:
                write(path)
            else:
                held = [mx.nd.array(v, ctx=mx.cpu(ctx), dtype=v.dtype) for v in arrays]
                mx.nd.save(str(path), dict(zip(content, held, strict=True)) if named else held)
            loaded = mx.nd.load(str(path))
            loaded = [loaded[n] for n in content] if named else loaded
            for i, (back, value) in enumerate(zip(loaded, arrays, strict=True)):
                assert back.dtype == value.dtype and np.array_equal(back.asnumpy(), value), name
                expected[f"{name}/{i}"] = value
        index.append(
            {
                "name": name,
                "file": path.name,
                "note": note,
                "names": list(content) if named else None,
                "count": len(arrays),
                "np_shape": np_shape,
                "loaded_ctx": [v.context.device_id for v in loaded],
            }
        )

    typed = {
        t: values(a, b, dtype=t) for t in "float32 float16 float64 int32 int64 uint8 int8".split()
    }
    typed["int64"][0, 0] = 2**40 + a
    sample("dtypes", "One array of each element type.", typed)
    sample(
        "unnamed",
        "Saved from a list, so it has no names.",
        [values(a), values(b, c), values(a, 1, c, 2)],
    )
    sample("empty", "Holds no arrays.", [])
    sample("from_cpu1", "Saved from cpu(1).", {"arg:w": values(c, a), "aux:m": values(c)}, ctx=1)
    sample(
        "zero_size",
        "A 0-size array, saved with NumPy shape semantics off.",
        {"before": values(a), "nothing": values(0, b), "after": values(c)},
    )
    sample(
        "np_shape",
        "0-size and 0-dimensional arrays, saved with NumPy shape semantics on.",
        {"nothing": values(a, 0), "scalar": values(), "after": values(b)},
        np_shape=True,
    )
    for name, version, device, note in (
        ("layout_v0", 0, (1, 0), "Packed by the generator: no per-array magic, 32-bit dimensions."),
        (
            "layout_v1",
            1,
            (1, 0),
            "Packed by the generator: first per-array magic, no storage type.",
        ),
        ("layout_v1_gpu", 1, (2, 3), "Packed by the generator: marked as saved from gpu(3)."),
    ):
        old = {"arg:fc_weight": values(b, a), "aux:bn_moving_var": values(b)}
        sample(
            name, note, old, partial(write_old_params, arrays=old, version=version, device=device)
        )

    nn = mx.gluon.nn
    net = casekit.chain(
        nn.Conv2D(a, 3, in_channels=b),
        nn.BatchNorm(in_channels=a),
        casekit.chain(nn.Dense(c, in_units=a)),
    )
    net.initialize()
    content = {}
    for name, param in net._collect_params_with_prefix().items():
        content[name] = values(*param.shape)
        param.set_data(mx.nd.array(content[name]))
    sample(
        "gluon_parameters",
        "Written by Gluon's save_parameters: dotted names, no arg:/aux: prefix.",
        content,
        lambda path: net.save_parameters(str(path)),
    )
    np.savez_compressed(folder / "expected.npz", **expected)
    write_json_list(folder / "index.json", index)
