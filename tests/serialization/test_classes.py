"""Classes sent by value to a real second process, and back."""

import abc
import dataclasses
import enum
import pickle
import subprocess
import sys
import typing

import cloudpickle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh._serialization import loads
from tests.serialization.trips import flat

WORKER = """
import pickle, sys
from mesh._serialization import dumps, loads
kept = []  # Keeps the classes alive, as a worker's functions and actor do.
while data := pickle.load(sys.stdin.buffer):
    function, value = loads(data)
    kept.append(value)
    pickle.dump(dumps(function(value))[0], sys.stdout.buffer)
    sys.stdout.flush()
"""


@pytest.fixture(scope="module")
def remote():
    def call(value, function=lambda value: value):
        pickle.dump(flat((function, value)), worker.stdin)
        worker.stdin.flush()
        return loads(pickle.load(worker.stdout))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WORKER], **pipes) as worker:
        yield call
        pickle.dump(None, worker.stdin)


def make_instances():
    class Colour(enum.Enum):
        RED = 1

    class Pair(typing.NamedTuple):
        left: int

    class Shape(abc.ABC):
        @abc.abstractmethod
        def area(self): ...

    @dataclasses.dataclass
    class Square(Shape):
        side: int

        def area(self):
            return self.side**2

    @dataclasses.dataclass(slots=True, frozen=True)
    class Frozen:
        x: int

    item = typing.TypeVar("item")

    @dataclasses.dataclass
    class Box(typing.Generic[item]):
        content: item

    class Slotted:
        __slots__ = ("__hidden", "__weakref__", "x")

        def __init__(self, x):
            self.x = self.__hidden = x

        def __eq__(self, other):
            return (self.x, self.__hidden) == (other.x, other.__hidden)

    return st.just(Colour.RED) | st.one_of(
        st.builds(kind, st.integers()) for kind in (Pair, Square, Frozen, Box, Slotted)
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(values=st.lists(make_instances(), min_size=1, max_size=4))
def test_classes_keep_their_identity(remote, values):
    arrived = remote(values)
    assert arrived == values
    assert [type(value) for value in arrived] == [type(value) for value in values]


def make_counter():
    step = 1

    class Counter:
        count = 0

        def bump(self):
            Counter.count += step
            return Counter.count

    def set_step(value):
        nonlocal step
        step = value

    return Counter, set_step


def test_loading_never_changes_the_original():
    counter, set_step = make_counter()
    data = flat(counter())
    counter.count = 10
    set_step(5)
    assert loads(data).bump() == 15


def test_loading_does_not_revert_a_copy(remote):
    counter, _ = make_counter()
    assert [remote(counter(), lambda c: c.bump()) for _ in range(3)] == [1, 2, 3]
    assert type(remote(counter())) is counter
    assert counter.count == 0


def test_changes_to_the_original_reach_copies_and_old_data_does_not_undo_them(remote):
    counter, set_step = make_counter()
    old = flat(counter())
    assert remote(counter(), lambda c: c.bump()) == 1
    counter.count = 100
    assert remote(counter(), lambda c: c.bump()) == 101
    set_step(5)
    assert remote(counter(), lambda c: c.bump()) == 105
    assert remote(old, lambda data: loads(data).bump()) == 110


def test_a_redefined_class_is_another_class(remote):
    (old, _), (new, set_step) = make_counter(), make_counter()
    set_step(2)
    assert remote([old(), new()], lambda both: [c.bump() for c in both]) == [1, 2]
    assert [type(c) for c in remote([old(), new()])] == [old, new]


def test_identity_is_shared_with_plain_cloudpickle(remote):
    counter, _ = make_counter()
    data = cloudpickle.dumps(counter())
    counter.count = 7
    assert type(remote(data, pickle.loads)) is counter
    assert counter.count == 7


def test_loading_makes_no_throwaway_subclass():
    made = []

    class Plugin:
        def __init_subclass__(cls):
            made.append(cls.__name__)

    class Reader(Plugin):
        pass

    assert loads(flat(Reader)) is Reader
    assert made == ["Reader"]
