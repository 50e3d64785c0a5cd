"""The chart's pods, run as containers. The tests share one cluster, and the last takes a node.

It builds the image, on MESH_BASE_IMAGE if that is set, and from deploy/wheels alone if that exists.
MESH_IMAGE names an image to use instead.
"""

import contextlib
import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from tests.deploy.chart import TOP, render
from tests.deploy.podman import Engine, podman
from tests.support import require, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# Leaves a large value in a node's store and a task running there, until its input ends.
THROUGH_A_DRAIN = """
import os, sys, time, mesh

@mesh.remote(max_retries=0)
def large(wait):
    if wait:
        open("/tmp/running", "w").close()
    while wait and os.path.exists("/tmp/running"):
        time.sleep(0.1)
    return b"x" * 5_000_000

mesh.init()
kept = large.remote(False)
mesh.wait([kept], fetch_local=False)
running = large.remote(True)
sys.stdin.read()
print([len(each) for each in mesh.get([kept, running], timeout=60)])
"""
SERVE = """
from mesh import serve
serve.start(http_options={"host": "0.0.0.0"})

@serve.deployment
def hello(request):
    return "hello"

serve.run(hello.bind())
"""


def image():
    require(shutil.which("podman"), "needs Podman")
    if named := os.environ.get("MESH_IMAGE"):
        return named
    flags = [f"--build-arg=PIP_NO_INDEX={int((TOP / 'deploy' / 'wheels').exists())}"]
    if base := os.environ.get("MESH_BASE_IMAGE"):
        flags.append(f"--build-arg=BASE={base}")
    podman("build", "-f", "deploy/Dockerfile", "-t", "mesh-chart-test", *flags, ".", cwd=TOP)
    return "localhost/mesh-chart-test"


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    objects = render(f"--set=image={image()}")
    with contextlib.closing(Engine(objects, tmp_path_factory.mktemp("volumes"))) as engine:
        engine.connect()
        node = engine.start("Deployment", "demo-nodes-fixed")
        until(lambda: node.passes("manager", "livenessProbe"), "the manager answers")
        assert not node.passes("manager", "readinessProbe"), "there is no GCS to join yet"
        gcs = engine.start("StatefulSet", "demo-gcs")
        head = engine.start("Deployment", "demo-head")
        for pod, container in ((gcs, "gcs"), (head, "manager"), (node, "manager")):
            until(lambda: pod.passes(container, "readinessProbe"), "it is ready")  # noqa: B023
        yield SimpleNamespace(engine=engine, gcs=gcs, head=head, node=node)


def nodes(pods):
    listed = json.loads(pods.gcs.run("gcs", "mesh-gcs", "nodes", "--json").stdout)
    return {node["hostname"]: node for node in listed}


def python(pod, program):
    return pod.run("pool", "python", "-c", program).stdout.strip()


def test_nodes_offer_what_their_pools_limits_allow(pods):
    head, node = (nodes(pods)[name] for name in ("demo-head", "demo-nodes-fixed"))
    assert head["head"] and not head["resources"].get("CPU")
    assert (node["resources"]["CPU"], node["resources"]["disk"]) == (1.5, 2)
    assert node["resources"]["object_store_memory"] == 200 << 20
    assert node["resources"]["memory"] == (1024 - 200 - 128) << 20
    assert node["labels"]["zone"] == "a"


def test_the_example_runs_and_workers_have_the_users_environment(pods):
    output = pods.head.run("pool", "python", "examples/word_stats.py", "--check").stdout
    assert "(demo-nodes-fixed)" in output and "gives the same counts" in output
    ask = "mesh.get(mesh.remote(lambda: (os.getuid(), os.environ['GREETING'])).remote())"
    assert python(pods.head, f"import os, mesh; print(*{ask})") == "1000 it's: {text}"


def test_the_services_lead_to_the_head_and_the_dashboard(pods):
    dashboard = pods.engine.start("Deployment", "demo-dashboard")
    until(lambda: dashboard.passes("dashboard", "readinessProbe"), "the dashboard is ready")
    fetch = "import urllib.request as r; print(r.urlopen('http://demo-dashboard:8265/').status)"
    assert python(pods.node, fetch) == "200"
    remote = "import mesh; mesh.init('mesh://demo-drivers:10001'); print(mesh.get(mesh.put(5)))"
    assert python(pods.node, remote) == "5"


def test_a_submitted_job_serves_on_the_head_at_the_services_port(pods):
    submit = ("mesh", "job", "submit", "--", "python", "-c", SERVE)
    pods.head.run("pool", *submit)
    fetch = "import urllib.request as r; print(r.urlopen('http://demo-serve:8000/').read())"
    try:
        assert python(pods.node, fetch) == "b'hello'"
    finally:
        python(pods.head, "import mesh; from mesh import serve; mesh.init(); serve.shutdown()")


def test_the_autoscalers_pod_is_ready_once_it_runs(pods):
    autoscaler = pods.engine.start("Deployment", "demo-autoscaler")
    until(lambda: autoscaler.passes("autoscaler", "readinessProbe"), "the autoscaler is ready")
    autoscaler.signal("TERM", "autoscaler")
    until(lambda: autoscaler.exit_codes() == [0], "it has stopped")


def test_losing_the_gcs_gets_no_node_restarted_or_taken_out_of_a_service(pods):
    before = nodes(pods)
    pods.gcs.signal("KILL", "gcs")
    assert all(pods.head.passes(name, "livenessProbe") for name in pods.head.containers)
    assert pods.head.passes("manager", "readinessProbe")
    podman("start", pods.gcs.id("gcs"))
    until(lambda: pods.gcs.passes("gcs", "readinessProbe"), "the GCS is back")
    assert [n["node"] for n in nodes(pods).values()] == [n["node"] for n in before.values()]


@pytest.mark.parametrize("container", ["manager", "store", "pool"])
def test_a_frozen_daemon_fails_its_liveness_probe(pods, container):
    pods.head.signal("STOP", container)
    try:
        assert not pods.head.passes(container, "livenessProbe")
    finally:
        pods.head.signal("CONT", container)
    until(lambda: pods.head.passes(container, "livenessProbe"), "it answers again")


def test_sigterm_drains_the_node_before_any_container_goes(pods):
    node, pipe = pods.node, subprocess.PIPE
    command = ["podman", "exec", "-i", pods.head.id("pool"), "python", "-c", THROUGH_A_DRAIN]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as driver:
        until(lambda: not node.run("pool", "test", "-e", "/tmp/running", check=False).returncode)
        node.signal("TERM", "pool", "store", "manager")
        until(lambda: not node.passes("manager", "readinessProbe"), "it is draining")
        assert all(node.passes(name, "livenessProbe") for name in node.containers)
        node.run("pool", "rm", "/tmp/running", check=False)  # The pod may end under it.
        until(lambda: node.exit_codes() == [0, 0, 0], "the containers have ended")
        assert driver.communicate(timeout=120)[0] == "[5000000, 5000000]\n"
    assert list(nodes(pods)) == ["demo-head"]
