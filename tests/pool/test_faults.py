"""When the pool or a template is killed, and when memory runs short."""

import os
import subprocess
import time

import psutil
import pytest

import mesh
from mesh.exceptions import ActorDiedError, OutOfMemoryError
from mesh_daemons.pool.hardware import Hardware
from tests.support import until


@mesh.remote
class Parent:
    def spawn(self):
        children = [subprocess.Popen(["sleep", "600"], start_new_session=s) for s in (False, True)]
        return [os.getppid(), os.getpid(), *(child.pid for child in children)]


def family_of(actor):
    """Its template, itself, and two children, of which one has left its session."""
    return [psutil.Process(pid) for pid in mesh.get(actor.spawn.remote())]


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def test_a_killed_template_leaves_nothing_and_is_replaced(start):
    start(num_cpus=1)
    actor = Parent.remote()
    family = family_of(actor)
    family[0].kill()
    until(lambda: have_ended(family), "all its descendants end")
    with pytest.raises(ActorDiedError, match="the template that forked it was killed by SIGKILL"):
        family_of(actor)
    assert mesh.get(mesh.remote(lambda: "fine").remote()) == "fine"


def test_a_killed_pool_leaves_nothing(start):
    start(num_cpus=1)
    actor = Parent.remote()
    family = family_of(actor)
    family[0].parent().kill()
    until(lambda: have_ended(family), "all its descendants end")


@pytest.mark.slow
def test_a_shortage_kills_the_task_and_spares_the_actor(start):
    def grow():
        kept = []
        for _ in range(40):
            kept.append(b"x" * (50 << 20))
            time.sleep(0.05)
        time.sleep(30)

    report = Hardware().measure()
    threshold = (report.memory_used + (700 << 20)) / report.memory
    start(num_cpus=2, _system_config={"memory_usage_threshold": threshold})
    actor = Parent.remote()
    family = family_of(actor)
    with pytest.raises(OutOfMemoryError):
        mesh.get(mesh.remote(max_retries=1)(grow).remote())
    assert family_of(actor)[1] == family[1]
