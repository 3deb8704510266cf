"""Matrix factorisation, with the tables on one device and the dense part replicated on two.

    python examples/matrix_factorisation.py

The tables are large and are read a few rows at a time, so they stay in one place and only those
rows travel. The ratings are made up: a product of low rank, plus noise.
"""

import numpy as np

import placement as mx

USERS, ITEMS, RANK, NOISE = 300, 200, 4, 0.1
FACTORS, HIDDEN, BATCH = 16, 16, 200


def recommender():
    sides = []
    for name, count in (("user", USERS), ("item", ITEMS)):
        with mx.AttrScope(ctx_group="tables"):
            ids = mx.sym.Variable(name)
            rows = mx.sym.Embedding(ids, input_dim=count, output_dim=FACTORS, name=f"{name}_table")
        with mx.AttrScope(ctx_group="dense"):
            sides.append(mx.sym.FullyConnected(rows, num_hidden=HIDDEN, name=f"{name}_dense"))
    with mx.AttrScope(ctx_group="dense"):
        product = mx.sym.sum(sides[0] * sides[1], axis=1)
        return mx.sym.LinearRegressionOutput(product, mx.sym.Variable("score"), name="rating")


def ratings():
    """Iterators over a third of the matrix to learn from, and over other entries to test on."""
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(USERS, RANK)) @ rng.normal(size=(RANK, ITEMS)) / np.sqrt(RANK)
    entries = rng.permutation(matrix.size)
    for part in (entries[:20_000], entries[20_000:22_000]):
        users, items = np.divmod(part, ITEMS)
        scores = matrix[users, items] + rng.normal(scale=NOISE, size=len(part))
        data = {"user": users, "item": items}
        yield mx.io.PrefetchingIter(mx.io.NDArrayIter(data, {"score": scores}, BATCH, shuffle=True))


def main():
    mx.random.seed(0)
    training, held_out = ratings()
    replicas = [mx.cpu(1), mx.cpu(2)]
    module = mx.mod.Module(
        recommender(),
        data_names=["user", "item"],
        label_names=["score"],
        context=replicas,
        group2ctxs={"tables": mx.cpu(0), "dense": replicas},
    )
    module.fit(
        training,
        held_out,
        eval_metric="rmse",
        optimizer="adam",
        optimizer_params={
            "lr_scheduler": mx.lr_scheduler.CosineScheduler(500),
            "learning_rate": 0.02,
        },
        initializer=mx.init.Xavier(),
        num_epoch=5,
    )
    print(module.report())
    ((_, error),) = module.score(held_out, "rmse")
    print(f"\nrmse {error:.3f} on held-out ratings, whose spread is 1 and whose noise is {NOISE}")


if __name__ == "__main__":
    main()
