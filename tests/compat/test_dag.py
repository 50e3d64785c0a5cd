import asyncio
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

import mesh
from mesh.dag import InputNode, MultiOutputNode

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture
def add():
    return mesh.remote(lambda left, right=1: left + right)


@pytest.fixture
def counter():
    @mesh.remote
    class Counter:
        def __init__(self, total=0):
            self.total = total

        def add(self, amount):
            self.total += amount
            return self.total

        @mesh.method(num_returns=2)
        def split(self, amount):
            return divmod(amount, 10)

    return Counter


def test_a_shared_node_runs_once_for_each_execution(add, counter):
    once = counter.remote().add.bind(1)
    graph = add.options(name="twice").bind(once, right=once)
    assert [mesh.get(graph.execute()) for _ in range(2)] == [2, 4]


def test_inputs(add):
    with InputNode() as given:
        whole, by_key, by_name = add.bind(given), add.bind(given[0], given["x"]), add.bind(given.x)
    assert mesh.get(whole.execute(1)) == 2
    assert mesh.get(by_key.execute(1, x=5)) == mesh.get(by_key.execute({0: 1, "x": 5})) == 6
    assert mesh.get(by_name.execute(x=3)) == mesh.get(by_name.execute(SimpleNamespace(x=3))) == 4
    with pytest.raises(KeyError, match="needs the argument 'x'"):
        by_key.execute(1, y=2)
    with pytest.raises(ValueError, match="one InputNode"):
        add.bind(given, InputNode()).execute(1)


def test_a_bound_actor_is_new_each_time_and_keeps_the_order_of_its_calls(add, counter):
    actor = counter.bind(add.bind(9))
    actor.add.bind(5)
    with pytest.raises(AttributeError, match="no method 'ad'"):
        actor.ad.bind(5)
    graph = actor.add.options(name="last").bind(100)
    assert [mesh.get(graph.execute()) for _ in range(2)] == [115, 115]
    assert mesh.get(mesh.remote(lambda it: mesh.get(it.add.remote(1))).bind(actor).execute()) == 11


def test_nested_nodes_arrive_as_refs(add):
    @dataclass(frozen=True)
    class Box:
        pair: tuple

    nested = {"boxes": [Box(namedtuple("Pair", "node plain")(add.bind(1), 10))]}
    unpack = mesh.remote(lambda it: mesh.get((pair := it["boxes"][0].pair).node) + pair.plain)
    assert mesh.get(unpack.bind(nested).execute()) == 12


def test_a_deep_graph_needs_no_recursion(add):
    node = 0
    for _ in range(1500):
        node = add.bind(node)
    assert mesh.get(node.execute()) == 1500


def test_a_method_with_several_results_gives_a_node_for_each(add, counter):
    tens, ones = counter.remote().split.bind(42)
    assert mesh.get(add.bind(tens, ones).execute()) == 6


def test_a_compiled_graph_gives_the_same_results(counter):
    first, second = counter.remote(), counter.remote(100)
    with InputNode() as given:
        graph = MultiOutputNode([first.add.bind(given[0]), second.add.bind(given[0])])
    compiled = graph.experimental_compile(_max_inflight_executions=2)
    assert [mesh.get(compiled.execute(number)) for number in (1, 2)] == [[1, 101], [3, 103]]
    assert compiled.execute(0)[1].get() == 103

    async def run_async():
        futures = await graph.experimental_compile(enable_asyncio=True).execute_async(1)
        return await asyncio.gather(*futures)

    assert asyncio.run(run_async()) == [4, 104]
    compiled.teardown(kill_actors=True)
    with pytest.raises(mesh.exceptions.RayChannelError):
        compiled.execute(1)
    with pytest.raises(mesh.exceptions.ActorDiedError):
        mesh.get(first.add.remote(1))
