"""Peers and roles on several nodes, which are cut off and lost."""

import json
import threading
from collections import Counter

import mesh
from mesh import rpc
from tests.hosts import Hosts
from tests.rpc.peers import ROOT
from tests.support import until


def test_a_hundred_roles_outlive_a_node(cluster):
    class Worker(rpc.Role):
        def __init__(self):
            self.go = threading.Event()

        def node(self):
            return mesh.get_runtime_context().get_node_id()

        def release(self):
            self.go.set()

        def square(self):
            return self.index**2

        def main(self):
            self.go.wait()
            group = rpc.get_group(Worker)
            neighbour = group.rpc_sync(f"Worker:{(self.index + 1) % self.count}")
            square = neighbour.square()
            group.barrier(timeout=120)
            return square, self.node()

    nodes = [cluster.add_node(num_cpus=1) for _ in range(4)]
    mesh.init(address=cluster.address)
    here = mesh.get_runtime_context().get_node_id()
    doomed = next(node for node in nodes[1:] if node.node_id != here)
    with rpc.start({Worker: 100}) as running:
        everyone = rpc.get_group(Worker).each(timeout=120)
        before = rpc.wait_all(everyone.node())
        assert len(Counter(before.values())) == 4
        lost = {name for name, node in before.items() if node == doomed.node_id}
        cluster.remove_node(doomed, allow_graceful=False)

        def all_answer():
            try:
                return rpc.wait_all(everyone.node())
            except rpc.PeerDiedError:  # A call that was sent as the node went.
                return None

        until(all_answer)
        rpc.wait_all(everyone.release())
        outcomes = running.wait(150)
    squares, after = zip(*(outcome.result() for outcome in outcomes.values()), strict=True)
    assert list(squares) == [((index + 1) % 100) ** 2 for index in range(100)]
    assert doomed.node_id not in after
    assert {name for name, outcome in outcomes.items() if outcome.restarts} == lost


def test_four_failures_on_three_hosts_touch_only_their_pair():
    with Hosts(3) as (a, b, c):
        # The head is the third host, which stays in touch with both ends of the link that is cut.
        flags = "--num-cpus", "1", "--link-grace", "2"
        address = c.start_node("--head", *flags)["address"]
        for host in (a, b):
            host.start_node("--address", address, *flags)
        program = (ROOT / "tests/rpc/on_hosts.py").read_text()
        caller, victim, third = (
            host.python(program, name) for host, name in ((a, "a"), (b, "b"), (c, "c"))
        )

        def tell(process, line):
            print(line, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        def third_goes_on(*others):
            """Its calls never stop. This waits for more to be answered, and gives any errors."""
            for other in others:
                assert tell(third, f"progress {other}") == []
                assert tell(caller, "add c") == [3] * 3

        assert tell(caller, "add b") == [3] * 3
        third_goes_on("a", "b")
        assert tell(caller, "raise b") == ["ZeroDivisionError"] * 3
        assert tell(caller, "late b") == ["RpcTimeoutError"] * 3
        third_goes_on("a", "b")

        assert tell(caller, "keep b") == 1
        a.cut(b)
        assert tell(caller, "add b") == ["PeerUnreachableError"] * 3
        third_goes_on("a", "b")
        a.heal(b)
        until(lambda: tell(caller, "add b") == [3] * 3, "the link has healed")
        assert tell(caller, "keep b") == 2
        third_goes_on("a", "b")

        assert tell(caller, "kill b") == ["PeerDiedError"] * 3
        assert tell(caller, "add b") == ["PeerDiedError"] * 3
        third_goes_on("a")
        assert victim.wait(60) != 0
        for process in (caller, third):
            print("leave all", file=process.stdin, flush=True)
        assert caller.wait(60) == third.wait(60) == 0
