import asyncio
import concurrent.futures
import operator
import os
import threading

import pytest

import mesh
from mesh.util.queue import Queue

pytestmark = pytest.mark.usefixtures("runtime")


def test_it_is_an_executor():
    with mesh.Executor() as executor:
        assert isinstance(executor, concurrent.futures.Executor)
        assert executor.submit(os.getpid).result() != os.getpid()
        assert executor.submit(dict, fn=1, function=mesh.put(2)).result() == {
            "fn": 1,
            "function": 2,
        }
        for chunksize in (1, 7):
            products = executor.map(operator.mul, range(30), range(99), chunksize=chunksize)
            assert list(products) == [x * x for x in range(30)]

        async def through_asyncio():
            return await asyncio.get_running_loop().run_in_executor(executor, abs, -3)

        assert asyncio.run(through_asyncio()) == 3
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)


def test_failures_stay_in_their_futures():
    with mesh.Executor(max_retries=0) as executor:
        raised = executor.submit(divmod, 1, 0)
        unpicklable = executor.submit(id, threading.Lock())
        crashed = executor.submit(os._exit, 1)
        fine = executor.submit(abs, -1)
    assert isinstance(raised.exception(0), ZeroDivisionError)
    assert isinstance(unpicklable.exception(0), TypeError)
    assert isinstance(crashed.exception(0), mesh.exceptions.WorkerCrashedError)
    assert fine.result(0) == 1


def test_only_calls_that_wait_can_be_cancelled():
    gate, executor = Queue(), mesh.Executor(max_workers=1)
    running, *waiting = [executor.submit(gate.get) for _ in range(3)]
    assert running.running() and not running.cancel()
    assert waiting[0].cancel()
    executor.shutdown(wait=False, cancel_futures=True)
    gate.put_nowait_batch([1, 2])
    assert not concurrent.futures.wait([running, *waiting], timeout=60).not_done
    assert running.result() == 1 and waiting[1].cancelled() and gate.get() == 2


def test_many_futures_share_one_thread_on_which_callbacks_may_block():
    gate, seen = Queue(), []
    with mesh.Executor() as executor:
        first = executor.submit(gate.get)
        first.add_done_callback(lambda _: seen.append(mesh.get(mesh.put("fetched"))))
        threads = threading.active_count()
        futures = [executor.submit(abs, -number) for number in range(200)]
        assert threading.active_count() <= threads + 1
        gate.put(None)
    assert [future.result(0) for future in futures] == list(range(200)) and seen == ["fetched"]


def test_bad_input_fails_at_the_call():
    with pytest.raises((TypeError, ValueError), match="num_cpu"):
        mesh.Executor(num_cpu=1)
    with pytest.raises(TypeError, match="plain functions"):
        mesh.Executor().submit(mesh.remote(lambda: 1))


def test_a_task_that_waits_on_an_executor_lends_out_its_cpus():
    @mesh.remote(num_cpus=4)
    def inner_sum():
        with mesh.Executor() as executor:
            return sum(executor.map(abs, range(-20, 0)))

    assert mesh.get(inner_sum.remote(), timeout=120) == 210
