import cloudpickle
import pytest

import mesh
from mesh.cluster_utils import Cluster
from tests.metrics.helpers import Endpoint


@pytest.fixture(scope="module")
def two_nodes(request):
    cloudpickle.register_pickle_by_value(request.module)
    with Cluster() as cluster:
        cluster.add_node(num_cpus=2, include_dashboard=True, dashboard_port=0)
        cluster.add_node(num_cpus=1, resources={"far": 1})
        cluster.connect()
        yield cluster
        mesh.shutdown()


@pytest.fixture
def endpoint(two_nodes):
    return Endpoint(two_nodes.webui_url)
