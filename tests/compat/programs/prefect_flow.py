"""A Prefect flow, on Ray's task runner or on threads: `prefect_flow.py ray|serial`."""

import os
import sys

from prefect import flow, task
from prefect.task_runners import ThreadPoolTaskRunner


@task
def primes_below(limit):
    return [n for n in range(2, limit) if all(n % d for d in range(2, n))]


@task
def total(lists):
    return sum(map(sum, lists))


@task
def refuse(amount):
    raise ValueError(f"{amount} is too much")


if sys.argv[1] == "ray":
    from prefect_ray import RayTaskRunner

    runner = RayTaskRunner(init_kwargs={"num_cpus": 2})
else:
    runner = ThreadPoolTaskRunner(max_workers=1)


@flow(task_runner=runner)
def survey():
    primes = primes_below.map([10, 100, 1000])
    summed = total.submit(list(primes))
    error = refuse.submit(summed).result(raise_on_failure=False)
    print("result:", [len(each) for each in primes.result()], summed.result(), repr(error))
    print("elsewhere:", task(lambda: os.getpid()).submit().result() != os.getpid())


survey()
