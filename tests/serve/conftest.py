import cloudpickle
import pytest

import mesh
from mesh import serve
from tests.serve.helpers import Server


@pytest.fixture(scope="module", autouse=True)
def _deployments_travel_by_value(request):
    """As a script's do. A replica then need not import the test module, and pytest with it."""
    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture(scope="module")
def server():
    """One runtime and one Serve for the module. Tests keep apart by their applications' names."""
    mesh.init("local", num_cpus=4, num_gpus=1)
    yield Server.start(max_body_bytes=8 << 20)
    mesh.shutdown()


@pytest.fixture
def clean(server):
    yield server
    for name in serve.status().applications:
        serve.delete(name)
