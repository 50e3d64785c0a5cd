"""Published libraries with a Ray back end, unmodified, in an environment that has no Ray."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HAMILTON_TELEMETRY_ENABLED": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` folder of an environment with mesh and the libraries."""
    folder = tmp_path_factory.mktemp("libraries")
    uv = [sys.executable, "-m", "uv", "--quiet"]
    install = [*uv, "pip", "install", "--compile-bytecode", "--python", folder]
    libraries = ["prefect==3.9.8", "modin==0.37.1", "apache-hamilton==1.90.0", "unidist==0.7.2"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    subprocess.run([*install, "--editable", HERE.parents[1], *libraries], check=True)
    subprocess.run([*install, "--no-deps", "prefect-ray==0.6.0"], check=True)
    assert not list(folder.glob("lib/*/site-packages/ray"))
    return folder / "bin"


@pytest.mark.parametrize(
    "name", ["prefect_flow", "modin_frames", "hamilton_graph", "unidist_tasks"]
)
def test_a_library_gives_its_serial_results(programs, tmp_path, name):
    environment = os.environ | NO_TELEMETRY | {"PREFECT_HOME": str(tmp_path)}
    environment["PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS"] = "300"

    def findings(*command):
        run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return [
            line for line in run.stdout.splitlines() if line.startswith(("result", "elsewhere"))
        ]

    program = HERE / "programs" / f"{name}.py"
    *serial, serial_place = findings(programs / "python", program, "serial")
    *on_mesh, mesh_place = findings(programs / "mesh", "as-ray", program, "ray")
    assert serial and on_mesh == serial
    assert (serial_place, mesh_place) == ("elsewhere: False", "elsewhere: True")
