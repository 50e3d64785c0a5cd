import asyncio
import gc
import os

import numpy as np
import pytest

import mesh
from tests.core.helpers import count, failure, get, store_used
from tests.support import until

pytestmark = pytest.mark.usefixtures("runtime")


@mesh.remote
class Source:
    async def numbers(self, upto):
        for number in range(upto):
            yield number

    def plain(self, upto):
        yield from range(upto)


def test_items_come_before_the_end_and_an_error_comes_last(tmp_path):
    @mesh.remote
    def pages():
        yield "first"
        until((tmp_path / "open").exists)
        yield np.ones(1 << 20)
        raise EOFError("truncated")

    stream = pages.remote()
    assert get(next(stream)) == "first"
    assert mesh.wait([stream], timeout=0) == ([], [stream])
    (tmp_path / "open").touch()
    assert mesh.wait([stream], timeout=60) == ([stream], [])
    second, last = stream
    assert get(second).sum() == 1 << 20
    failure(EOFError, last, "truncated")
    assert stream.is_finished()


@pytest.mark.parametrize("method", ["numbers", "plain"])
def test_an_async_actor_streams_to_an_async_reader(method):
    async def read():
        call = getattr(Source.remote(), method).options(_generator_backpressure_num_objects=3)
        return [await ref async for ref in call.remote(100)]

    assert asyncio.run(read()) == list(range(100))


def test_backpressure_holds_the_producer(tmp_path):
    @mesh.remote(_generator_backpressure_num_objects=2)
    def counted():
        for _ in range(30):
            yield count(tmp_path)

    for taken, ref in enumerate(counted.remote(), 1):
        assert get(ref) == taken
        assert (tmp_path / "ran").stat().st_size <= taken + 2


def test_a_retry_repeats_no_item(tmp_path):
    @mesh.remote(_generator_backpressure_num_objects=1)
    def fragile():
        attempt = count(tmp_path)
        for number in range(6):
            if (attempt, number) == (1, 3):
                os._exit(1)
            yield number

    assert get(list(fragile.remote())) == list(range(6))


def test_dropping_a_stream_ends_its_producer_and_frees_its_items(tmp_path):
    @mesh.remote(_generator_backpressure_num_objects=4)
    def endless():
        try:
            while True:
                yield np.ones(1 << 18)
        finally:
            count(tmp_path, "closed")

    gc.collect()  # An error that an earlier test caught holds that test's refs.
    stream = endless.remote()
    next(stream)
    del stream
    until((tmp_path / "closed").exists)
    until(lambda: store_used() == 0)


def test_dynamic_returns():
    @mesh.remote(num_returns="dynamic")
    def some():
        yield from range(3)
        raise KeyError("no more")

    *made, last = get(some.remote())
    assert get(made) == [0, 1, 2]
    failure(KeyError, last)
