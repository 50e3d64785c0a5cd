"""Linux's memfds and pidfds, on every build of Python.

Python has these calls only if the headers that it was compiled against did. conda's builds use
older ones, whatever the machine that they run on, so there the calls go through the C library.
"""

import os

P_PIDFD = 3  # For `os.waitid`.

_MFD_CLOEXEC = 1
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # The same on x86, Arm, POWER, RISC-V and s390.


def memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return _call("memfd_create", os.fsencode(name), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid)
    return _call("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    import signal

    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(pidfd, number)
    else:
        _call("syscall", _PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def _call(function: str, *arguments: int | bytes) -> int:
    import ctypes

    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
