"""A parameter server and three workers fit a linear model, though one worker is killed midway.

    python examples/parameter_server.py

The server only serves: it publishes the model, and is stopped when the workers have finished. It
remembers each worker's progress, so a worker that is started again goes on where it was.
It needs numpy.
"""

import os
import signal
import threading

import numpy as np

from mesh import rpc

TRUE_WEIGHTS = np.array([3.0, -2.0, 0.5])
STEPS, RATE = 60, 0.05


class Model:
    def __init__(self):
        self._lock = threading.Lock()  # Calls come on several threads.
        self._weights = np.zeros(3)
        self._steps = {}

    def weights(self):
        return self._weights

    def steps_of(self, worker):
        return self._steps.get(worker, 0)

    def update(self, worker, gradient):
        with self._lock:
            self._weights = self._weights - RATE * gradient
            self._steps[worker] = self.steps_of(worker) + 1
            return self._weights


class Server(rpc.Role):
    def __init__(self):
        rpc.get_group("training").publish("model", Model())


class Worker(rpc.Role):
    def main(self):
        model = rpc.get_group("training").rpc_sync("model")
        weights = model.weights()
        for step in range(model.steps_of(self.name), STEPS):
            if (self.index, self.restarts, step) == (1, 0, STEPS // 2):
                os.kill(os.getpid(), signal.SIGKILL)
            x = np.random.default_rng([self.index, step]).normal(size=(32, 3))
            errors = x @ weights - x @ TRUE_WEIGHTS
            weights = model.update(self.name, 2 * x.T @ errors / len(x))
        rpc.get_group(Worker).barrier()
        return model.steps_of(self.name), model.weights()


def main():
    outcomes = rpc.launch({Server: 1, Worker: 3}, groups={"training": [Server, Worker]})
    for name in ("Worker:0", "Worker:1", "Worker:2"):
        steps, weights = outcomes[name].result()
        print(f"{name}: {steps} steps, {outcomes[name].restarts} restarts")
    print("weights:", *(f"{weight:.3f}" for weight in weights))


if __name__ == "__main__":
    main()
