"""Train an Equinox model across two devices, tagged with scopes. Needs the `examples` extra.

python examples/equinox_mlp.py
"""

import equinox as eqx
import jax
import numpy as np
import optax

import placement as pl

GROUP2CTX = {"front": pl.cpu(0), "back": pl.cpu(1)}
OPTIMIZER = optax.adamw(1e-2)


class Model(eqx.Module):
    encoder: eqx.nn.Linear
    decoder: eqx.nn.Linear

    def __call__(self, x):
        with pl.AttrScope(ctx_group="front"):
            x = jax.nn.relu(self.encoder(x))
        with pl.AttrScope(ctx_group="back"):
            return self.decoder(x)


def create():
    first, second = jax.random.split(jax.random.key(0))
    model = Model(eqx.nn.Linear(16, 64, key=first), eqx.nn.Linear(64, 1, key=second))
    return model, OPTIMIZER.init(model)


@pl.jit(group2ctx=GROUP2CTX, donate_argnums=(0, 1))
def step(model, state, x, y):
    loss, gradients = jax.value_and_grad(lambda m: ((jax.vmap(m)(x) - y) ** 2).mean())(model)
    updates, state = OPTIMIZER.update(gradients, state, model)
    return eqx.apply_updates(model, updates), state, loss


def main():
    x = np.random.default_rng(0).normal(size=(32, 16)).astype(np.float32)
    y = np.sin(x[:, :1]) + x[:, 1:2]
    model, state = step.initialize(create, x, y)
    for number in range(41):
        model, state, loss = step(model, state, x, y)
        if number % 20 == 0:
            print(f"step {number:2}: loss {loss:.3f}")
    print()
    print(step.report(model, state, x, y))


if __name__ == "__main__":
    main()
