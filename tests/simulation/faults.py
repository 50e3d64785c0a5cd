"""What goes wrong. Each fault ends by itself, and a host whose node has died starts another."""

import math

from mesh._wire.session import Request
from tests.simulation.processes import Driver
from tests.simulation.workers import Worker

KINDS = (
    "break_connection", "delay", "partition", "isolate", "pause", "pause_host", "kill_worker",
    "kill_driver", "kill_node", "kill_sidecar", "kill_gcs", "fill_disk", "exhaust_memory", "drain",
    "partition", "kill_node",
)  # fmt: skip


class Faults:
    def __init__(self, cluster):
        self._cluster, self._oracle = cluster, cluster.oracle
        self._world, self._random = cluster.world, cluster.world.random
        self.over_at = 0.0

    def schedule(self, count, within_s):
        kinds = self._random.sample(KINDS, self._random.choice((1, 2, 4, len(KINDS))))
        self._left, self._last_at = self._random.choices(kinds, k=count), self._world.now + within_s
        self.over_at = self._last_at
        for _ in range(count // 3):
            self._world.after(self._random.random() * within_s, self._strike, self._left.pop())
        self._chance = len(self._left) / 60
        self._oracle.on_activity = self._strike_perhaps

    def _strike_perhaps(self, node):
        """Most faults come just as something is happening, and often to the node where it does."""
        if self._left and self._world.now < self._last_at and self._random.random() < self._chance:
            delay_s = self._random.random() ** 4 * 0.5
            self.over_at = max(self.over_at, self._world.now + delay_s)
            self._world.after(delay_s, self._strike, self._left.pop(), node)

    def _strike(self, kind, busy=None):
        if nodes := self._cluster.living():
            node = self._random.choice([*nodes, busy] if busy in nodes else nodes)
            for_s = self._random.choice((0.05, 0.5, 1.5, 3.0, 5.0, 11.0))
            self._world.note("FAULT", kind, node, f"{for_s} s")
            self._oracle.seen[kind] += 1
            self.over_at = max(self.over_at, self._world.now + for_s)
            getattr(self, kind)(node, for_s)

    def _pairs(self, node, everyone=False):
        """Between its host and one other machine or all, in one direction or both."""
        here = node.host.name
        others = ["gcs", *(host.name for host in self._cluster.hosts if host is not node.host)]
        others = others if everyone else [self._random.choice(others)]
        outwards, inwards = [(here, other) for other in others], [(other, here) for other in others]
        self._oracle.troubled.add(here)
        return self._random.choice((outwards, inwards, outwards + inwards))

    def break_connection(self, node, _):
        for pair in self._pairs(node, everyone=True):
            self._world.break_connection(pair, overtaken=self._random.random() < 0.3)

    def delay(self, node, for_s):
        for pair in self._pairs(node):
            self._world.slow_until[pair] = self._world.now + for_s

    def partition(self, node, for_s, everyone=False):
        for pair in self._pairs(node, everyone):
            self._world.cut_until[pair] = self._world.now + for_s

    def isolate(self, node, for_s):
        self.partition(node, for_s, everyone=True)

    def pause(self, node, for_s):
        party = self._random.choice([self._cluster.gcs, node.manager, *node.parties()])
        self._oracle.troubled.add("gcs" if party is self._cluster.gcs else node.host.name)
        self._world.note("pauses", party)
        party.pause(for_s)

    def pause_host(self, node, for_s):
        self._oracle.troubled.add(node.host.name)
        for party in node.parties():
            party.pause(for_s)

    def kill_worker(self, node, _):
        if workers := [process for process in node.processes if type(process) is Worker]:
            self._random.choice(workers).crash()

    def kill_driver(self, node, _):
        if drivers := [process for process in node.processes if type(process) is Driver]:
            drivers[0].end("was killed")

    def kill_node(self, node, for_s):
        node.end("its host or manager died", for_s)

    def kill_sidecar(self, node, _):
        node.kill(self._random.choice((node.store, node.pool)))

    def kill_gcs(self, _, for_s):
        self._oracle.troubled.add("gcs")
        self._cluster.kill_gcs(for_s)

    def fill_disk(self, node, for_s):
        node.host.disk_full_until = self._world.now + for_s

    def exhaust_memory(self, node, _):
        self._oracle.shortages += 1
        node.pool.reach(node.pool.run_short_of_memory)

    def drain(self, node, for_s):
        gcs, deadlines = self._cluster.gcs, self._oracle.drain_deadlines
        deadlines[node.id] = min(deadlines.get(node.id, math.inf), self._world.now + for_s)
        request = Request(0, b"", "drain_node", {"node": node.id.hex(), "deadline_s": for_s})
        gcs.reach(gcs.on_command, request)
