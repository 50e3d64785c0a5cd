"""Hamilton, with its Ray adapter and executor or without: `hamilton_graph.py ray|serial`."""

import os
import sys

from hamilton import base, driver
from hamilton.execution.executors import SynchronousLocalTaskExecutor
from hamilton.htypes import Collect, Parallelizable


def squares(limit: int) -> list:
    return [n * n for n in range(limit)]


def mean(squares: list) -> float:
    return sum(squares) / len(squares)


def spread(squares: list, mean: float) -> float:
    return max(squares) - mean


def pid() -> int:
    return os.getpid()


def start(limit: int) -> Parallelizable[int]:
    yield from range(1, limit)


def steps(start: int) -> int:
    count = 0
    while start > 1:
        start, count = 3 * start + 1 if start % 2 else start // 2, count + 1
    return count


def all_steps(steps: Collect[int]) -> list:
    return sorted(steps)


plain, fanned = (driver.Builder().with_modules(sys.modules[__name__]) for _ in range(2))
executor = SynchronousLocalTaskExecutor()
if sys.argv[1] == "ray":
    from hamilton.plugins import h_ray

    executor = h_ray.RayTaskExecutor(num_cpus=2)
    plain = plain.with_adapters(h_ray.RayGraphAdapter(base.DictResult()))
fanned = fanned.enable_dynamic_execution(allow_experimental_mode=True).with_remote_executor(
    executor
)

print("result:", fanned.build().execute(["all_steps"], inputs={"limit": 30}))
found = plain.build().execute(["mean", "spread", "pid"], inputs={"limit": 1000})
print("result:", found["mean"], found["spread"])
print("elsewhere:", found["pid"] != os.getpid())
