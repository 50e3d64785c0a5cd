"""The daemons of `mesh.init()` end with their driver, however either side ends."""

import os
import signal
import stat
import subprocess
import sys

import psutil
import pytest

from mesh import _launch
from tests.operating.machine import daemon_of, family, survivors
from tests.support import until

DRIVER = """
import os, sys, threading, mesh
starter = threading.Thread(target=mesh.init, kwargs={"num_cpus": 1})
starter.start()
starter.join()
import subprocess
mesh.get(mesh.remote(lambda: subprocess.Popen(["setsid", "sleep", "600"]).pid).remote())
if not os.fork():
    sys.stdin.read()  # It has every descriptor of the driver's, and outlives it.
    os._exit(0)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def launched(machine):
    launched = _launch.launch_local({"num_cpus": 1}, {}, {}, str(machine.folder))
    launched.wait_until_ready("node", "", 60)
    yield launched
    launched.stop()


def test_stop_leaves_nothing(launched):
    processes = family(launched.pid)
    assert stat.S_IMODE(os.stat(launched.run_directory).st_mode) == 0o700
    assert launched.failure() is None
    launched.stop()
    assert not survivors(processes)
    assert not os.path.exists(launched.run_directory)


def test_the_daemons_share_no_terminal_session_or_output_with_the_driver(launched):
    ours = {os.readlink(f"/proc/self/fd/{number}") for number in (1, 2)} - {os.devnull}
    for kind in ("gcs", *_launch.NODE_DAEMONS):
        pid = daemon_of(launched.pid, kind).pid
        assert os.getsid(pid) != os.getsid(0)
        assert not ours & {os.readlink(f"/proc/{pid}/fd/{number}") for number in (0, 1, 2)}


def test_one_daemons_death_ends_all_and_is_named(launched):
    processes = family(launched.pid)
    daemon_of(launched.pid, "store").kill()
    assert "mesh-store was killed by SIGKILL" in until(launched.failure)
    assert not survivors(processes)


def test_a_killed_launcher_takes_its_daemons_and_the_next_clears_up(launched, machine):
    processes = family(launched.pid)
    os.kill(launched.pid, signal.SIGKILL)
    until(lambda: not survivors(processes))
    successor = _launch.Launched(str(machine.folder))
    successor.ask("states", names=[])
    assert list(map(str, machine.run_directories())) == [successor.run_directory]
    successor.stop()


def test_a_daemon_that_cannot_start_says_why(machine):
    launched = _launch.launch_local({}, {"capacity": -1}, {}, str(machine.folder))
    assert "capacity must be above 0" in until(launched.failure)
    launched.stop()


def test_a_killed_driver_leaves_nothing_though_it_forked_and_started_from_a_thread(machine):
    driver = machine.spawn("python", "-c", DRIVER)
    assert driver.stdout.readline(), driver.stderr.read()
    launcher = next(p for p in psutil.Process(driver.pid).children() if p.name() == "mesh-launcher")
    processes = family(launcher.pid)
    assert "sleep" in [process.name() for process in processes]
    driver.kill()
    until(lambda: not survivors(processes))
    assert not machine.run_directories()


def test_a_temporary_directory_that_is_too_long_for_sockets(tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 90)).mkdir()
    with pytest.raises(ValueError, match="bytes too long"):
        _launch.Launched(str(long))
    monkeypatch.delenv("MESH_TMPDIR", raising=False)
    monkeypatch.setenv("TMPDIR", str(long))
    assert _launch.user_directory() == f"/tmp/mesh-{os.geteuid()}"


def test_a_planted_link_is_not_taken_for_the_users_directory(machine):
    (link := machine.folder / f"mesh-{os.geteuid()}").symlink_to(machine.folder)
    with pytest.raises(PermissionError, match="not a directory of this user's"):
        _launch.Launched(str(machine.folder))
    link.unlink()


def test_importing_it_imports_nothing_heavy():
    program = "import sys, mesh._launch; print(*{'zmq', 'json', 'subprocess'} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", program]).strip()
