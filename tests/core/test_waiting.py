"""Every wait has a reason, and one that cannot end is reported unasked."""

import os

import pytest

import mesh
from mesh.exceptions import GetTimeoutError
from mesh.util import placement_group
from tests.core.helpers import echo, explains, gate, get
from tests.support import until


@mesh.remote
class Selfish:
    def ask_myself(self):
        return mesh.get(mesh.get_runtime_context().current_actor.answer.remote())

    def answer(self):
        return 42


@pytest.fixture
def told(capsys):
    seen = []

    def times(*words):
        seen.extend(capsys.readouterr().err.splitlines())
        return sum(all(word in line for word in words) for line in seen)

    return times


def test_hopeless_waits_are_explained_and_reported_once(start, told):
    start(num_cpus=2, resources={"disk": 1})
    heavy = echo.options(num_cpus=3, name="heavy_step").remote()
    after = echo.remote(heavy)
    actor = Selfish.options(num_gpus=1).remote()
    group = placement_group([{"CPU": 1}] * 3)
    stuck = Selfish.remote().ask_myself.remote()

    explains(after, "waits for an argument", "heavy_step needs 3 CPU", "most on one node is 2 CPU")
    explains(actor.answer.remote(), "waits for its actor", "1 GPU")
    explains(group.ready(), "3 x (1 CPU)", "2 of the 3 bundles")
    explains(stuck, "waits in `get`", "deadlock")
    with pytest.raises(GetTimeoutError, match="heavy_step"):
        mesh.get(after, timeout=0.01)
    assert get(echo.remote("not held up")) == "not held up"
    for words in (["heavy_step"], ["Selfish", "GPU"], ["Placement group"], ["deadlock"]):
        assert until(lambda words=words: told(*words), f"the driver is told of {words}") == 1
    assert told("heavy_step") == 1


def test_a_wait_names_who_holds_the_resource(start, tmp_path, told):
    start(num_cpus=2, resources={"disk": 1})
    on_disk = {"resources": {"disk": 1}}
    running = gate.options(**on_disk).remote(tmp_path)
    explains(running, "is running")
    explains(echo.options(**on_disk).remote(), "0 disk free", "task gate")
    (tmp_path / "open").touch()

    parent = mesh.remote(**on_disk)(lambda: mesh.get(echo.options(**on_disk).remote())).remote()
    explains(parent, "disk", "deadlock")
    until(lambda: told("deadlock"))


def test_fractions_and_gpus_are_shared_out(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    start(num_cpus=1, num_gpus=2)

    @mesh.remote(num_cpus=0.25, num_gpus=0.5)
    class Model:
        def devices(self):
            return mesh.get_gpu_ids(), os.environ["CUDA_VISIBLE_DEVICES"]

    models = [Model.remote() for _ in range(5)]
    seen = get([model.devices.remote() for model in models[:4]])
    assert sorted(seen) == [([4], "4")] * 2 + [([5], "5")] * 2
    explains(models[4], "actor Model x4")
    mesh.kill(models[0])
    assert get(models[4].devices.remote()) == seen[0]
