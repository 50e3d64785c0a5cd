"""A real Slurm on loopback, with its own folder, ports and munge key.

It has two slurmd on this host, so that a job can have two Slurm nodes.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.deploy.servers import free_port, running
from tests.support import require, until

HOSTS = ("one", "two")
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
DefMemPerCPU=500
KillWait=10
PartitionName=all Nodes=ALL Default=YES
"""
HOST = "NodeName={} NodeHostname=localhost NodeAddr=127.0.0.1 Port={} CPUs=4 RealMemory=8000\n"


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MESH_", "SLURM_"))}
        self.environment = inherited | {
            "SLURM_CONF": f"{folder}/slurm.conf",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "MESH_TMPDIR": f"{folder}/t",
            "MESH_INTERFACE": "lo",
        }

    def run(self, *command):
        return subprocess.check_output(command, env=self.environment, text=True, cwd=self.folder)

    def submit(self, script, *flags):
        with tempfile.NamedTemporaryFile("w", dir=self.folder) as file:
            print("#!/bin/sh", script, sep="\n", file=file, flush=True)
            return self.run("sbatch", "--parsable", *flags, file.name).strip()

    def jobs(self):
        return self.run("squeue", "--noheader", "--format=%i").split()

    def output(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def exit_code(self, job):
        until(lambda: job not in self.jobs(), f"job {job} has ended", 150)
        fields = self.run("scontrol", "show", "job", job).split()
        return next(int(f[9:].split(":")[0]) for f in fields if f.startswith("ExitCode="))

    def processes(self):
        """Of any job of this Slurm."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                variables = process.environ()
                ours = variables.get("SLURM_CONF") == self.environment["SLURM_CONF"]
                if ours and "SLURM_JOB_ID" in variables:
                    found.append(process.cmdline())
        return found

    def leftovers(self):
        return self.processes() + list(self.folder.glob("t/mesh-*/*"))


@contextlib.contextmanager
def started():
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    require(all(map(shutil.which, programs)), "needs Debian's slurm-wlm")
    require(os.geteuid() == 0, "needs root, to run slurmd")
    with contextlib.ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="sl", dir="/tmp")))
        (folder / "t").mkdir()
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(64))
        hosts = "".join(HOST.format(name, free_port()) for name in HOSTS)
        (folder / "slurm.conf").write_text(hosts + CONFIG.format(folder=folder, port=free_port()))
        slurm = Slurm(folder)

        def serve(name, *command):
            undo.enter_context(running(command, folder / f"{name}.log", slurm.environment))

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("pid", "seed", "log")]
        socket = folder / "munge.socket"
        serve("munged", "munged", "-Ff", f"--key-file={folder}/key", f"--socket={socket}", *files)
        until(socket.exists, "munged listens")
        serve("slurmctld", "slurmctld", "-D")
        for name in HOSTS:
            serve(name, "slurmd", "-D", "-N", name)
        until(lambda: slurm.run("sinfo", "-h", "-o%t").split() == ["idle"], "Slurm is ready")
        try:
            yield slurm
        finally:
            slurm.run("scancel", "--me")
            until(lambda: not slurm.jobs(), "every job has ended")
