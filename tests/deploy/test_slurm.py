"""`mesh slurm`, and the command provider, on a real Slurm."""

import json
import os
from pathlib import Path

import pytest

import mesh
from tests.deploy import slurm as real_slurm
from tests.deploy.servers import running
from tests.support import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

EXAMPLE = Path(__file__).parents[2] / "examples" / "word_stats.py"
# Says what it sees, and then holds its cluster until its file is removed.
HOLD = """
import json, os, signal, sys, time, mesh
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(42))
mesh.init()
assert mesh.get(mesh.remote(lambda: 7).remote()) == 7
seen = {"address": os.environ["MESH_ADDRESS"], "secret": os.environ["MESH_TOKEN"]}
seen["nodes"] = [node["Resources"] for node in mesh.nodes()]
with open(sys.argv[1] + ".new", "w") as file:
    json.dump(seen, file)
os.rename(file.name, sys.argv[1])
while os.path.exists(sys.argv[1]):
    time.sleep(0.1)
assert mesh.get(mesh.remote(lambda: 8).remote()) == 8
"""


@pytest.fixture(scope="module")
def shared_slurm():
    with real_slurm.started() as started:
        (started.folder / "hold.py").write_text(HOLD)
        yield started


@pytest.fixture
def slurm(shared_slurm):
    yield shared_slurm
    shared_slurm.run("scancel", "--me")
    until(lambda: not shared_slurm.jobs(), "every job has ended")
    assert shared_slurm.leftovers() == []


def hold(slurm, name, *flags):
    return slurm.submit(f"exec mesh slurm run python hold.py {name}", *flags)


def seen_by(slurm, job, name):
    path = slurm.folder / name
    until(lambda: path.exists() or job not in slurm.jobs(), "the job's program runs", 150)
    assert path.exists(), slurm.output(job)
    return json.loads(path.read_text())


def test_a_batch_script_runs_the_example(slurm):
    job = slurm.submit(f"mesh slurm run python {EXAMPLE} --check", "--nodes=2", "--cpus-per-task=1")
    assert slurm.exit_code(job) == 0, slurm.output(job)
    assert "A plain loop gives the same counts" in slurm.output(job)
    assert slurm.output(job).count(" on node ") == 2
    assert "srun: error" not in slurm.output(job)


def test_two_jobs_share_a_host_and_each_has_its_share(slurm):
    jobs = {
        "a": hold(slurm, "a", "--nodelist=one", "--cpus-per-task=1", "--mem=1000"),
        "b": hold(slurm, "b", "--nodelist=one", "--ntasks=3", "--mem-per-cpu=1000"),
    }
    a, b = (seen_by(slurm, job, name) for name, job in jobs.items())
    assert a["address"] != b["address"] and a["secret"] != b["secret"]
    for seen, cpus in ((a, 1), (b, 3)):
        [node] = seen["nodes"]
        assert node["CPU"] == cpus
        memory = node["memory"] + node["object_store_memory"]
        assert memory == pytest.approx(cpus * 1000 << 20, rel=0.01)
        assert seen["secret"] not in str(slurm.processes())
    for name, job in jobs.items():  # The second goes on after the first has cleaned up.
        (slurm.folder / name).unlink()
        assert slurm.exit_code(job) == 0, slurm.output(job)
        assert "mesh1-" not in slurm.output(job)


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("sh -c 'exit 7'", 7, "1 node at"),
        ("-- sh -c 'kill -9 $$'", 137, "1 node at"),
        ("no-such-program", 127, "no-such-program is not a program"),
        ("--interface nope true", 1, "has no 'nope' with an IPv4 address"),
    ],
)
def test_the_exit_code_comes_back(slurm, line, code, words):
    job = slurm.submit(f"mesh slurm run {line}")
    assert slurm.exit_code(job) == code, slurm.output(job)
    assert words in slurm.output(job)


def test_a_node_that_cannot_start_fails_the_job_with_the_cause(slurm):
    job = slurm.submit("MESH_RESOURCES=disk mesh slurm run touch ran", "--nodes=2")
    assert slurm.exit_code(job) == 1
    assert "--resources must be JSON" in slurm.output(job)
    assert not (slurm.folder / "ran").exists()


def test_a_warning_signal_reaches_the_command(slurm):
    job = hold(slurm, "warned")
    seen_by(slurm, job, "warned")
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    assert slurm.exit_code(job) == 42, slurm.output(job)


def test_under_salloc_unequal_hosts_serve_a_program_written_for_ray(slurm):
    program = slurm.folder / "for_ray.py"
    program.write_text("import ray; ray.init(); print(ray.cluster_resources()['CPU'])")
    assert slurm.run("salloc", "-n5", "mesh", "slurm", "run", "mesh", "as-ray", program) == "5.0\n"


def test_the_nodes_end_if_the_command_that_started_them_is_killed(slurm):
    job = slurm.submit("mesh slurm run sh -c 'kill -9 $PPID'; echo killed; sleep 600")
    until(lambda: "killed" in slurm.output(job), "it has been killed")
    until(lambda: "mesh" not in str(slurm.leftovers()), "only the script is left")


def test_scancel_leaves_nothing_behind(slurm):
    job = hold(slurm, "cancelled", "--nodes=2", "--ntasks-per-node=2", "--cpus-per-task=2")
    assert [node["CPU"] for node in seen_by(slurm, job, "cancelled")["nodes"]] == [4, 4]
    assert slurm.processes() and list(slurm.folder.glob("t/mesh-*/*"))
    slurm.run("scancel", job)
    slurm.exit_code(job)
    assert slurm.leftovers() == []


def test_the_command_provider_of_the_manual_adds_and_removes_a_node(slurm, cluster):
    manual = (EXAMPLE.parents[1] / "docs" / "slurm.md").read_text()
    config = manual.split("```yaml\n")[1].split("```")[0]
    (slurm.folder / "scaling.yaml").write_text(config.replace("timeout_s: 120", "timeout_s: 1"))
    cluster.add_node(num_cpus=0)
    mesh.init(cluster.address)
    command = ["env", f"--chdir={slurm.folder}", "mesh-autoscaler", "run", "--config=scaling.yaml"]
    given = {"MESH_TOKEN": os.environ["MESH_TOKEN"], "MESH_ADDRESS": cluster.address}
    with running(command, slurm.folder / "autoscaler.log", slurm.environment | given):

        @mesh.remote(num_cpus=4)
        def where():
            return os.environ["SLURM_JOB_ID"], b"x" * 1_000_000

        ref = where.remote()
        [job] = until(slurm.jobs, "a job is submitted")
        assert mesh.wait([ref], timeout=120, fetch_local=False)[0], slurm.output(job)
        until(lambda: not slurm.jobs(), "the idle node's job has ended")
        assert mesh.get(ref) == (job, b"x" * 1_000_000)
        assert [node["Alive"] for node in mesh.nodes()].count(True) == 1
