"""The machine as workers find it: CPUs and memory within their cgroups, and GPUs."""

import contextlib
import ctypes
import itertools
import os
import re
from collections.abc import Iterator, Sequence

from mesh._wire.pool import PoolReport

_NVIDIA_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # The second is WSL's.
_DEVICE = re.compile(r"\d+|(GPU|MIG)-.+")
# The files with a cgroup's limit and use, and the prefix of its statistics, in v2 and in v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class Hardware:
    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        self._cpu_groups = list(_cgroups(proc, "cpu"))
        self._memory_groups = list(_cgroups(proc, "memory"))
        names = _nvidia_names() if any(map(os.path.exists, _NVIDIA_DEVICES)) else []
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._devices, self._accelerator = visible(names, chosen)
        self._listed = tuple(itertools.takewhile(_DEVICE.fullmatch, _entries(chosen or "")))
        self._cpus = min([float(len(os.sched_getaffinity(0))), *self._cpu_quotas()])
        self._memory = (0, 0)

    def measure(self) -> PoolReport:
        with contextlib.suppress(KeyError, ValueError):  # Out of descriptors: keep the last.
            self._memory = min(self._memories())
        return PoolReport(self._cpus, *self._memory, self._devices, self._accelerator, self._listed)

    def _cpu_quotas(self) -> Iterator[float]:
        for group in self._cpu_groups:
            words = _read(group, "cpu.max").split() or [
                _read(group, "cpu.cfs_quota_us"),
                _read(group, "cpu.cfs_period_us"),
            ]
            if words[0].isdecimal():
                yield int(words[0]) / int(words[1])

    def _memories(self) -> Iterator[tuple[int, int]]:
        """Limits with their use. Cached files do not count: the kernel can drop them."""
        machine = dict(re.findall(r"(MemTotal|MemAvailable): +(\d+)", _read(self._proc, "meminfo")))
        total = int(machine["MemTotal"]) << 10
        yield total, total - (int(machine["MemAvailable"]) << 10)
        for group, (limit_file, use_file, prefix) in itertools.product(
            self._memory_groups, _MEMORY_FILES
        ):
            if (limit := _read(group, limit_file)).isdecimal() and int(limit) < total:
                statistics = _read(group, "memory.stat")
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", statistics, re.MULTILINE)
                yield int(limit), max(0, int(_read(group, use_file)) - sum(map(int, cached)))


def _read(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), "rb", 0) as file:
            return os.fsdecode(file.readall()).strip()
    except OSError:
        return ""


def _cgroups(proc: str, controller: str) -> Iterator[str]:
    """The folders of this process's cgroup and of its visible ancestors."""
    paths = {}
    for line in _read(proc, "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = path
    for line in _read(proc, "self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split()
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        root, point = mount.split()[3:5]
        parts = os.path.relpath(paths[kind], root).split("/")
        if parts[0] in (".", ".."):  # A container sees its own cgroup as the root.
            parts = []
        for depth in range(len(parts) + 1):
            yield os.path.join(point, *parts[:depth])


def visible(names: Sequence[str], chosen: str | None) -> tuple[tuple[str, ...], str]:
    """The devices that workers may use, and their type, given the name of each GPU found."""
    if not names:
        return (), ""
    devices = [str(index) for index in range(len(names))]
    if chosen is not None:
        # As CUDA reads the list: it ends at the first entry that names no device.
        entries, known = _entries(chosen), set(devices)
        devices = list(
            itertools.takewhile(lambda e: e in known or e.startswith(("GPU-", "MIG-")), entries)
        )
    if not devices:
        return (), ""
    name = names[int(devices[0]) if devices[0].isdecimal() else 0]
    model = re.match(r"\w+\s+([A-Z0-9]+)", name)  # "NVIDIA A100-SXM4-40GB", "Tesla T4".
    return tuple(devices), model[1] if model else ""


def _entries(chosen: str) -> list[str]:
    return [entry.strip() for entry in chosen.split(",")]


def _nvidia_names() -> list[str]:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    if nvml.nvmlInit_v2():
        return []
    count, handle, name = ctypes.c_uint(), ctypes.c_void_p(), ctypes.create_string_buffer(96)
    names = []
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        # A GPU that the cgroup withholds is counted, but gives no handle, and CUDA skips it.
        if not nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
            nvml.nvmlDeviceGetName(handle, name, len(name))
            names.append(name.value.decode())
    nvml.nvmlShutdown()
    return names
