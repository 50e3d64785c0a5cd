"""Bugs that chaos runs found, and that need real processes to show."""

import os

import psutil

import mesh
from tests.support import PATIENCE, until

FAR = {"far": 1}


def test_a_task_that_sees_its_store_die_before_its_manager_does_is_retried(cluster, tmp_path):
    @mesh.remote(resources=FAR)
    def store():
        mesh.put(bytes(200_000))
        (tmp_path / "pid.new").write_text(str(os.getpid()))
        (tmp_path / "pid.new").rename(tmp_path / "pid")
        until((tmp_path / "go").exists)
        return bytes(200_000)

    cluster.add_node()
    doomed = cluster.add_node(resources=FAR)
    cluster.connect()
    ref = store.remote()
    until((tmp_path / "pid").exists)
    worker = psutil.Process(int((tmp_path / "pid").read_text()))
    cluster._pause("node", doomed)
    cluster._kill("store", doomed)
    (tmp_path / "go").touch()
    until(lambda: not worker.is_running(), "the worker ends, rather than report an error")
    cluster._resume("node", doomed)
    cluster.add_node(resources=FAR)
    assert mesh.get(ref, timeout=PATIENCE) == bytes(200_000)
