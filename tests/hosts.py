"""Real hosts on one machine, joined by a switch whose links can be cut.

Each host has its own network, processes, name and temporary directory for mesh, and all of them end
with the process that made them. Nothing changes outside the namespaces.

    with Hosts(3) as (a, b, c):
        address = a.start_node("--head")["address"]
        b.start_node("--address", address)
        a.cut(b)
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile

from tests.support import require

_TOOLS = ("ip", "nft", "nsenter", "unshare")
_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


class Host:
    def __init__(self, name, ip, temp, secret):
        self.name, self.ip = name, ip
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MESH_")}
        self.environment = inherited | {"MESH_TMPDIR": temp, "MESH_TOKEN": secret}
        self._losses = {}
        self._started = []
        # The shell is the host's init: it lasts until its input closes, and takes the rest with it.
        script = 'mount -t tmpfs none "$1" && hostname "$0" && ip link set lo up && echo && read _'
        namespaces = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._init = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", script, name, temp], **_PIPES
        )
        assert self._init.stdout.readline(), f"cannot make the namespaces of {name}"
        self.pid = self._init.pid

    def spawn(self, *command, **options):
        """A `Popen` on this host. Its pid is that of a go-between, outside the host."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        enter += [f"--pid=/proc/{self.pid}/ns/pid_for_children", f"--wdns={os.getcwd()}"]
        options.setdefault("env", self.environment)
        self._started.append(subprocess.Popen([*enter, *map(str, command)], **options))
        return self._started[-1]

    def run(self, *command, input=None, timeout_s=120):
        """The output of a command that must succeed."""
        process = self.spawn(*command, stderr=subprocess.PIPE, **_PIPES)
        output, errors = process.communicate(input, timeout_s)
        assert process.returncode == 0, f"{command} failed on {self.name}:\n{output}{errors}"
        return output

    def python(self, program, *arguments):
        """Starts a program, with text pipes to its input and from its output."""
        return self.spawn(sys.executable, "-u", "-c", program, *arguments, **_PIPES)

    def mesh(self, *arguments):
        return self.run(sys.executable, "-m", "mesh", *arguments)

    def start_node(self, *flags):
        """`mesh start`, and what it reports: `node`, `address`, `driver_address` and more."""
        return json.loads(self.mesh("start", "--json", "--node-ip-address", self.ip, *flags))

    def lose(self, other, percent):
        """Drops this share of the packets between the two hosts, both ways and in silence."""
        for receiver, sender in ((self, other), (other, self)):
            receiver._losses[sender.ip] = percent
            receiver._filter()

    def cut(self, other):
        self.lose(other, 100)

    def heal(self, other):
        self.lose(other, 0)

    def power_off(self):
        """Kills every process of the host."""
        self._init.stdin.close()
        for process in [*self._started, self._init]:
            with process:
                process.wait(60)
        self._started.clear()

    def _filter(self):
        rules = "".join(
            f"ip saddr {ip} {f'numgen random mod 100 < {percent}' * (percent < 100)} drop\n"
            for ip, percent in self._losses.items()
            if percent
        )
        chain = f"chain input {{\ntype filter hook input priority 0\n{rules}}}"
        self.run("nft", "-f", "-", input=f"flush ruleset\ntable ip faults {{\n{chain}\n}}\n")


class Hosts:
    """A context manager that gives a list of hosts, which share a secret."""

    def __init__(self, count):
        require(os.geteuid() == 0, "network namespaces need root")
        require(all(map(shutil.which, _TOOLS)), "needs iproute2, nftables and util-linux")
        probe = subprocess.run(["unshare", "--net", "true"], capture_output=True)
        require(probe.returncode == 0, "this machine does not allow network namespaces")
        self._count, self._made = count, []

    def __enter__(self):
        self._temp, secret = tempfile.mkdtemp(prefix="hosts", dir="/tmp"), secrets.token_hex()
        try:
            self._made.append(switch := Host("switch", "", self._temp, secret))
            switch.run("ip", "-batch", "-", input="link add hub type bridge\nlink set hub up\n")
            for number in range(1, self._count + 1):
                self._made.append(Host(f"host{number}", f"10.77.0.{number}", self._temp, secret))
                _plug(self._made[-1], switch)
        except BaseException:
            self.__exit__()
            raise
        return self._made[1:]

    def __exit__(self, *_):
        for host in self._made:
            host.power_off()
        os.rmdir(self._temp)


def _plug(host, switch):
    ends = f"{host.name} netns {switch.pid} type veth peer name eth0 netns {host.pid}"
    subprocess.run(["ip", "link", "add", *ends.split()], check=True)
    switch.run("ip", "link", "set", host.name, "master", "hub", "up")
    host.run("ip", "-batch", "-", input=f"addr add {host.ip}/24 dev eth0\nlink set eth0 up\n")
