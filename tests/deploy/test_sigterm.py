"""`--drain-on-sigterm` and `health --alive`, with a node's daemons started one by one."""

import contextlib
import os
import time

import pytest

import mesh
from tests.operating.machine import Machine
from tests.support import until

KINDS = ("pool", "store", "node")


@pytest.fixture
def machine():
    with contextlib.closing(Machine()) as made:
        made.settings["MESH_TOKEN"] = os.environ["MESH_TOKEN"]
        made.settings["MESH_RUN_DIRECTORY"] = f"{made.folder}/run"
        yield made


def start(machine, kind, seconds, address=""):
    return machine.spawn(
        f"mesh-{kind}",
        "run",
        f"--drain-on-sigterm={seconds}",
        MESH_ADDRESS=address,
        MESH_HOST="127.0.0.1",
        MESH_NUM_CPUS="1",
    )


@pytest.fixture
def busy_node(machine, cluster):
    """Starts a node whose one task runs while a file exists. Returns its daemons and the ref."""

    def make(seconds):
        cluster.add_node(num_cpus=0)
        daemons = [start(machine, kind, seconds, cluster.address) for kind in KINDS]
        mesh.init(cluster.address)
        flag = machine.folder / "running"

        @mesh.remote(max_retries=0)
        def work():
            flag.touch()
            while flag.exists():
                time.sleep(0.02)
            return b"x" * 1_000_000

        ref = work.remote()
        until(flag.exists, "the task runs")
        return daemons, ref

    return make


def test_the_task_finishes_and_its_value_outlives_the_node(machine, busy_node):
    daemons, ref = busy_node(100)
    for daemon in daemons:
        daemon.terminate()
    assert "it is draining (it got SIGTERM)" in machine.run("mesh-node", "health", code=1)
    machine.run("mesh-node", "health", "--alive")
    (machine.folder / "running").unlink()
    assert [daemon.wait(60) for daemon in daemons] == [0, 0, 0]
    assert len(mesh.get(ref)) == 1_000_000


def test_at_the_deadline_it_leaves_and_the_task_learns_why(busy_node):
    daemons, ref = busy_node(0.2)
    for daemon in daemons:
        daemon.terminate()
    assert [daemon.wait(60) for daemon in daemons] == [0, 0, 0]
    with pytest.raises(Exception, match="it got SIGTERM"):
        mesh.get(ref)


def test_a_store_without_a_manager_is_alive_and_stops_at_once(machine):
    store = start(machine, "store", 1000)
    until((machine.folder / "run" / "store.lock").exists, "it has started")
    machine.run("mesh-store", "health", code=1)
    machine.run("mesh-store", "health", "--alive")
    store.terminate()
    assert store.wait(60) == 0
