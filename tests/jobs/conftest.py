import pytest

from mesh.cluster_utils import Cluster
from mesh.job_submission import JobSubmissionClient


@pytest.fixture(scope="module")
def shared():
    """A head with a dashboard, and a node with the resource "far"."""
    with Cluster() as cluster:
        cluster.add_node(num_cpus=2, include_dashboard=True, dashboard_port=0)
        cluster.add_node(num_cpus=1, resources={"far": 1})
        yield cluster


@pytest.fixture
def direct(shared):
    return JobSubmissionClient(shared.address)


@pytest.fixture(params=["direct", "http"])
def client(request, shared):
    direct = request.param == "direct"
    return JobSubmissionClient(shared.address if direct else f"http://{shared.webui_url}")
