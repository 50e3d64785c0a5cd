"""Three real hosts, and the link between two of them cut."""

import json
import subprocess
import sys

from tests.hosts import Hosts
from tests.support import until

# Each line of input names a caller and a callee. The answer is "ok", or the error's types.
DRIVER = """
import sys, mesh
mesh.init("auto")

@mesh.remote(num_cpus=0, max_concurrency=4)
class Peer:
    def ping(self):
        return "ok"

    def call(self, other):
        try:
            return mesh.get(other.ping.remote())
        except Exception as error:
            return " ".join(kind.__name__ for kind in type(error).__mro__)

peers = {name: Peer.options(resources={name: 1}).remote() for name in "abc"}
for line in sys.stdin:
    calls = [peers[pair[0]].call.remote(peers[pair[1]]) for pair in line.split()]
    print(",".join(mesh.get(calls)))
"""
PAIRS = ["ab", "ac", "ba", "ca", "bc", "cb"]


def test_a_cut_link_fails_only_its_own_pairs_calls_and_heals():
    with Hosts(3) as (a, b, c):
        flags = ("--link-grace", 2, "--num-cpus", 1, "--resources")
        address = a.start_node("--head", *flags, '{"a": 1}')["address"]
        b.start_node("--address", address, *flags, '{"b": 1}')
        c.start_node("--address", address, *flags, '{"c": 1}')
        driver = a.python(DRIVER)

        def outcomes():
            print(*PAIRS, file=driver.stdin, flush=True)
            return dict(zip(PAIRS, driver.stdout.readline().strip().split(","), strict=True))

        assert set(outcomes().values()) == {"ok"}
        b.cut(c)
        doctor = a.spawn(sys.executable, "-m", "mesh", "doctor", "--json", stdout=subprocess.PIPE)
        failed = {pair: kinds.split() for pair, kinds in outcomes().items() if kinds != "ok"}
        assert failed.keys() == {"bc", "cb"}
        for kinds in failed.values():
            assert {"PeerUnreachableError", "ActorUnavailableError"} <= set(kinds)
        findings = json.loads(doctor.communicate()[0])
        troubles = [each["detail"] for each in findings if each["result"] == "failed"]
        assert doctor.returncode == 1
        assert [host.ip in text for host, text in zip((c, b), troubles, strict=True)] == [True] * 2

        b.heal(c)
        until(lambda: set(outcomes().values()) == {"ok"})
        assert [node["alive"] for node in json.loads(a.mesh("status", "--json"))["nodes"]] == [
            True
        ] * 3
