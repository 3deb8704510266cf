"""A worker of versus_mxnet.py: one workload, under `placement`, `mxnet` or `jax`."""

import importlib
import time

import harness
import numpy as np
from workloads import WORKLOADS, training_step


class Contender:
    def load(self, package, workload):
        """Import the package, start its runtime and make the data, none of which is timed."""
        self.package, self.workload = importlib.import_module(package), WORKLOADS[workload]
        self.values = self.workload.values()
        if package == "jax":
            self.package.device_put(np.zeros(1, np.float32)).block_until_ready()
        else:
            self.package.nd.array(np.zeros(1, np.float32), self.package.cpu(0)).wait_to_read()

    def first_step(self):
        """The seconds from nothing to the first gradients: build, bind, compile and run."""
        start = time.perf_counter()
        prepare = _jitted if self.package.__name__ == "jax" else _bound
        self.step, self.results = prepare(self.package, self.workload, self.values)
        self.step()
        return time.perf_counter() - start

    def turn(self, seconds):
        return harness.turn(self.step, seconds)

    def peak(self):
        return harness.peak_mebibytes()

    def save(self, path):
        np.savez(path, **self.results())


def _bound(mx, workload, values):
    executor = workload.bind(mx, values)

    def results():
        gradients = {name: executor.grad_dict[name].asnumpy() for name in workload.trained}
        return {"loss": executor.outputs[0].asnumpy().reshape(()), **gradients}

    return training_step(executor), results


def _jitted(jax, workload, values):
    def loss(trained, fed):
        return jax.numpy.square(workload.function(jax, {**trained, **fed})).mean()

    compiled = jax.jit(jax.value_and_grad(loss))
    trained = jax.device_put({name: values[name] for name in workload.trained})
    fed = jax.device_put({name: values[name] for name in workload.fed})

    def step():
        return jax.block_until_ready(compiled(trained, fed))

    def results():
        value, gradients = step()
        return {"loss": value, **gradients}

    return step, results


if __name__ == "__main__":
    harness.serve(Contender())
