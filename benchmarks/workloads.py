"""The five workloads, written once against the API that `placement` shares with MXNet.

`mx` is either package. The first half of the layers is in the group `front` and the second in
`back`. Beside each model is the same function in plain JAX, which one `jax.jit` runs as the limit.
"""

import math
import zlib

import numpy as np


class Workload:
    """A model whose loss is the mean square of its last layer.

    Attributes:
        fed, trained: The shapes of the variables that take no gradient, and of those that do.
    """

    fed: dict
    trained: dict
    layers: int

    def symbol(self, mx):
        """The last layer."""
        raise NotImplementedError

    def function(self, jax, arrays):
        """The last layer, from JAX arrays by name."""
        raise NotImplementedError

    def scope(self, mx, layer):
        return mx.AttrScope(ctx_group="front" if layer < self.layers // 2 else "back")

    def loss(self, mx):
        last = self.symbol(mx)
        with self.scope(mx, self.layers - 1):
            return mx.sym.MakeLoss(mx.sym.mean(mx.sym.square(last)))

    def values(self):
        """Seeded values, the same in every process, that keep activations near unit size."""
        values = {}
        for name, shape in {**self.fed, **self.trained}.items():
            variance = 2 / math.prod(shape[1:]) if name.endswith("weight") else 0.25
            draws = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
            values[name] = (draws * math.sqrt(variance)).astype(np.float32)
        return values

    def bind(self, mx, values, **keywords):
        """An executor on `cpu(0)` and `cpu(1)` that holds `values`."""
        executor = self.loss(mx).simple_bind(
            mx.cpu(0),
            group2ctx={"front": mx.cpu(0), "back": mx.cpu(1)},
            grad_req={name: "write" if name in self.trained else "null" for name in values},
            **self.fed,
            **self.trained,
            **keywords,
        )
        for name, value in values.items():
            executor.arg_dict[name][:] = value
        return executor


def training_step(executor):
    """A function that runs forward and backward, and waits for every output and gradient."""
    results = [*executor.outputs, *(each for each in executor.grad_arrays if each is not None)]

    def step():
        executor.forward(is_train=True)
        executor.backward()
        for array in results:
            array.wait_to_read()

    return step


class Chain(Workload):
    """`x * 1.01` and `tanh` in turn, on ten numbers."""

    def __init__(self, operators=1000):
        self.layers, self.fed, self.trained = operators, {}, {"data": (10,)}

    def symbol(self, mx):
        with self.scope(mx, 0):
            x = mx.sym.Variable("data")
        for layer in range(self.layers):
            with self.scope(mx, layer):
                x = mx.sym.tanh(x) if layer % 2 else x * 1.01
        return x

    def function(self, jax, arrays):
        x = arrays["data"]
        for layer in range(self.layers):
            x = jax.numpy.tanh(x) if layer % 2 else x * 1.01
        return x


class Stack(Workload):
    """Layers with a weight and a bias, each followed by a ReLU."""

    def __init__(self, layers, data, weight):
        self.layers, self.width, self.fed, self.trained = layers, weight[0], {"data": data}, {}
        for layer in range(layers):
            self.trained |= {f"l{layer}_weight": weight, f"l{layer}_bias": weight[:1]}

    def symbol(self, mx):
        with self.scope(mx, 0):
            x = mx.sym.Variable("data")
        for layer in range(self.layers):
            with self.scope(mx, layer):
                x = mx.sym.Activation(self.layer_symbol(mx, x, f"l{layer}"), act_type="relu")
        return x

    def function(self, jax, arrays):
        x = arrays["data"]
        for layer in range(self.layers):
            weight, bias = arrays[f"l{layer}_weight"], arrays[f"l{layer}_bias"]
            x = jax.nn.relu(self.layer_function(jax, x, weight, bias))
        return x


class Mlp(Stack):
    def __init__(self, width, batch, layers=8):
        super().__init__(layers, (batch, width), (width, width))

    def layer_symbol(self, mx, x, name):
        return mx.sym.FullyConnected(x, num_hidden=self.width, name=name)

    def layer_function(self, jax, x, weight, bias):
        return x @ weight.T + bias


class Convolutions(Stack):
    def __init__(self):
        super().__init__(4, (16, 64, 32, 32), (64, 64, 3, 3))

    def layer_symbol(self, mx, x, name):
        return mx.sym.Convolution(x, num_filter=self.width, kernel=(3, 3), pad=(1, 1), name=name)

    def layer_function(self, jax, x, weight, bias):
        return jax.lax.conv(x, weight, (1, 1), "SAME") + bias[:, None, None]


class Lstm(Workload):
    """Unrolled, so that every time step reads each layer's weights."""

    def __init__(self, steps=35, layers=4, width=200, batch=20):
        self.steps, self.layers, self.width = steps, layers, width
        self.fed, self.trained = {"data": (steps, batch, width)}, {}
        for layer in range(layers):
            self.fed |= {f"l{layer}_h": (batch, width), f"l{layer}_c": (batch, width)}
            for part in (f"l{layer}_i2h", f"l{layer}_h2h"):
                self.trained |= {f"{part}_weight": (4 * width, width), f"{part}_bias": (4 * width,)}

    def symbol(self, mx):
        sym, variables = mx.sym, {}
        for layer in range(self.layers):
            with self.scope(mx, layer):
                names = [n for n in (*self.fed, *self.trained) if n.startswith(f"l{layer}_")]
                variables |= {name: sym.Variable(name) for name in names}

        def dense(x, part):
            weight, bias = variables[f"{part}_weight"], variables[f"{part}_bias"]
            return sym.FullyConnected(x, weight, bias, num_hidden=4 * self.width)

        with self.scope(mx, 0):
            xs = list(
                sym.split(sym.Variable("data"), num_outputs=self.steps, axis=0, squeeze_axis=1)
            )
        for layer in range(self.layers):
            h, c = variables[f"l{layer}_h"], variables[f"l{layer}_c"]
            with self.scope(mx, layer):
                for step, x in enumerate(xs):
                    gates = dense(x, f"l{layer}_i2h") + dense(h, f"l{layer}_h2h")
                    i, f, g, o = sym.split(gates, num_outputs=4, axis=1)
                    c = sym.sigmoid(f) * c + sym.sigmoid(i) * sym.tanh(g)
                    h = xs[step] = sym.sigmoid(o) * sym.tanh(c)
        with self.scope(mx, self.layers - 1):
            return sym.concat(*xs, dim=0)

    def function(self, jax, arrays):
        jnp, sigmoid = jax.numpy, jax.nn.sigmoid

        def dense(x, part):
            return x @ arrays[f"{part}_weight"].T + arrays[f"{part}_bias"]

        xs = list(jnp.unstack(arrays["data"]))
        for layer in range(self.layers):
            h, c = arrays[f"l{layer}_h"], arrays[f"l{layer}_c"]
            for step, x in enumerate(xs):
                gates = dense(x, f"l{layer}_i2h") + dense(h, f"l{layer}_h2h")
                i, f, g, o = jnp.split(gates, 4, axis=1)
                c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
                h = xs[step] = sigmoid(o) * jnp.tanh(c)
        return jnp.concatenate(xs)


WORKLOADS = {
    "chain": Chain(),
    "small-mlp": Mlp(width=128, batch=32),
    "large-mlp": Mlp(width=1024, batch=256),
    "lstm": Lstm(),
    "convolutions": Convolutions(),
}
