"""mesh works on a Python that was built without memfds and pidfds, as conda's are."""

import os
import signal
import subprocess

import pytest

from mesh._wire import kernel


@pytest.fixture
def built_without(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    monkeypatch.delattr(signal, "pidfd_send_signal", raising=False)


def test_a_memfd_has_its_name_and_is_not_inherited(built_without):
    with open(kernel.memfd_create("named"), "r+b") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:named")
        assert not os.get_inheritable(file.fileno())


def test_a_pidfd_signals_and_reaps_its_process(built_without):
    with subprocess.Popen(["sleep", "60"]) as child:
        pidfd = kernel.pidfd_open(child.pid)
        kernel.pidfd_send_signal(pidfd, signal.SIGTERM)
        assert os.waitid(kernel.P_PIDFD, pidfd, os.WEXITED).si_status == signal.SIGTERM
        with pytest.raises(ProcessLookupError):
            kernel.pidfd_send_signal(pidfd, signal.SIGTERM)
        os.close(pidfd)
