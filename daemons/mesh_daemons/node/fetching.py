"""Gets values from their homes, and copies into this node's store."""

from functools import partial

from mesh._wire import ids
from mesh._wire.peers import CopyAdded, DropCopy, Evacuate, Locate, Located
from mesh._wire.store import Fetch, Fetched, Source
from mesh._wire.values import STORED, Fault, Value
from mesh_daemons.node.cluster import Cluster
from mesh_daemons.node.lending import Lending
from mesh_daemons.node.objects import Objects, Record, Waiter, lost
from mesh_daemons.node.post import Post, Reason

SOURCES_NAMED = 4  # To a store, which finds its own place in the broadcast from there.


class _Pull:
    __slots__ = ("size", "sources", "waiters")

    def __init__(self, size: int, sources: tuple[Source, ...]) -> None:
        self.size, self.sources = size, sources
        self.waiters: list[Waiter] = []


class Fetching:
    def __init__(self, post: Post, cluster: Cluster, objects: Objects, lending: Lending) -> None:
        self._post, self._cluster, self._objects, self._lending = post, cluster, objects, lending
        self._locating: dict[bytes, None] = {}
        self._sources: dict[bytes, tuple[Source, ...]] = {}  # As other homes last named them.
        self._pulls: dict[bytes, _Pull] = {}  # By copy.
        self._evacuated: set[bytes] = set()
        self._spare: dict[bytes, bytes] = {}  # Evacuated copies that work here may yet read.

    def here(self, waiter: Waiter) -> Waiter:
        """A waiter for `Objects.wait` that calls this one once the value can be read here."""
        return partial(self._on_value, waiter)

    def sources(self, object_id: bytes) -> tuple[Source, ...]:
        record = self._objects.records.get(object_id)
        if record is None or record.sources is None:
            return self._sources.get(object_id, ())
        nodes = record.sources[:1] + record.sources[1:][1 - SOURCES_NAMED :]
        if self._post.me in record.sources and self._post.me not in nodes:
            nodes[-1] = self._post.me
        return tuple(Source(node, self._cluster.info[node].store_address) for node in nodes)

    def _on_value(self, waiter: Waiter, object_id: bytes, value: Value) -> None:
        if value.kind != STORED or value.data in self._objects.copies:
            waiter(object_id, value)
            return
        if (pull := self._pulls.get(value.data)) is None:
            pull = self._pulls[value.data] = _Pull(value.size, self.sources(object_id))
            others = tuple(
                source
                for source in pull.sources
                if source.node != self._post.me and source.node not in self._cluster.dead
            )
            if others:
                self._post.send(self._post.store, Fetch(value.data, value.size, others))
            else:
                self._post.send(self._post.me, Fetched(value.data, Fault("ObjectLostError", "")))
        pull.waiters.append(waiter)

    def on_fetched(self, _: bytes, fetched: Fetched) -> None:
        copy, fault, object_id = fetched.copy, fetched.fault, ids.object_of(fetched.copy)
        pull, home = self._pulls.pop(copy), copy[: ids.NODE_BYTES]
        if fault is None:
            self._objects.copies.add(copy)
            if home == self._post.me:
                self.on_copy_added(home, CopyAdded(copy))
            elif home in self._cluster.dead:
                self._objects.drop_copy(copy, self._post.me)
            else:
                self._post.send(home, CopyAdded(copy))
        elif fault.kind not in ("ObjectLostError", "PeerUnreachableError"):
            self._fail(pull, object_id, fault.value())
            return
        elif (record := self._current(copy)) is not None:
            gone = [n for n, _ in pull.sources if n in self._cluster.dead or n == self._post.me]
            missing = (*fetched.missing, *gone)
            report = Locate(
                object_id, copy, missing, unreachable=bool(pull.sources and not missing)
            )
            if home != self._post.me:
                self._objects.forget_value(record)
                record.missing = False
                self.locate(report)
            elif (passing := self._heed(report)) is not None:
                self._fail(pull, object_id, passing)
                return
        for waiter in pull.waiters:
            self._objects.wait(object_id, self.here(waiter))

    @staticmethod
    def _fail(pull: _Pull, object_id: bytes, fault: Value) -> None:
        for waiter in pull.waiters:
            waiter(object_id, fault)

    def _current(self, copy: bytes) -> Record | None:
        """The record whose value this copy still is."""
        record = self._objects.records.get(ids.object_of(copy))
        return record if record and record.value and record.value.data == copy else None

    def locate(self, locate: Locate) -> None:
        object_id, home = locate.object, locate.object[: ids.NODE_BYTES]
        if home in self._cluster.dead:
            cause = f"its home, node {ids.short(home)}, has died ({self._cluster.dead[home]})"
            self._objects.resolve(object_id, lost(object_id, cause, "OwnerDiedError"))
        elif home in self._cluster.down_since:
            fault = self._cluster.unreachable(home, f"Object {object_id.hex()} is kept")
            self._objects.disappoint(object_id, fault.value())
        else:
            self._locating[object_id] = None
            self._post.send(home, locate)

    def on_locate(self, node: bytes, locate: Locate) -> None:
        if locate.copy and (passing := self._heed(locate)) is not None:
            self._post.send(node, Located(locate.object, passing, (), passing=True))
        else:
            self._objects.wait(locate.object, partial(self._answer, node))

    def _answer(self, node: bytes, object_id: bytes, value: Value) -> None:
        self._lending.send(node, Located(object_id, value, self.sources(object_id)), value.refs)

    def _heed(self, report: Locate) -> Value | None:
        """Acts, at home, on a failed fetch. Returns a fault if another try would fail alike."""
        record = self._current(report.copy)
        if record is None or record.sources is None:
            return None
        if report.unreachable and not record.rebuildable:
            what = f"Object {report.object.hex()} is stored"
            nodes = ", ".join(self._cluster.name(node) for node in record.sources[:SOURCES_NAMED])
            text = f"{what} on node {nodes}, whose store cannot be reached from where it is needed."
            return Fault("PeerUnreachableError", text).value()
        for node in report.missing:
            if node in record.sources:
                record.sources.remove(node)
                self._objects.drop_copy(report.copy, node)
        if report.unreachable or not record.sources:
            self._objects.forget_value(record)
        return None

    def on_located(self, _: bytes, located: Located) -> None:
        self._locating.pop(located.object, None)
        record = self._objects.records.get(located.object)
        if located.passing:
            self._objects.disappoint(located.object, located.value)
        elif record is not None and record.value is None:
            if located.sources:
                record.tracked, self._sources[located.object] = True, located.sources
            self._objects.resolve(located.object, located.value)

    def on_freed(self, object_id: bytes) -> None:
        if (record := self._objects.records.get(object_id)) is None:
            self._sources.pop(object_id, None)
            if copy := self._spare.pop(object_id, None):
                self._objects.drop_copy(copy, self._post.me)
        elif object_id in self._sources or object_id in self._spare:  # Held again since.
            record.tracked = True

    def on_copy_added(self, node: bytes, added: CopyAdded) -> None:
        record = self._current(added.copy)
        if record is None or record.sources is None:
            self._objects.drop_copy(added.copy, node)
        elif node not in record.sources:
            record.sources.append(node)

    def on_drop_copy(self, _: bytes, drop: DropCopy) -> None:
        if drop.copy in self._evacuated and (record := self._current(drop.copy)) is not None:
            record.tracked, self._spare[ids.object_of(drop.copy)] = True, drop.copy
        else:
            self._objects.drop_copy(drop.copy, self._post.me)

    def evacuate(self) -> None:
        """Asks other homes to do without the copies here."""
        for copy in sorted(self._objects.copies - self._evacuated):
            if not copy.startswith(self._post.me):
                self._post.send(copy[: ids.NODE_BYTES], Evacuate(copy))
        self._evacuated = set(self._objects.copies)

    def on_evacuate(self, node: bytes, evacuate: Evacuate) -> None:
        def let_go(_: bytes, __: Value) -> None:
            record = self._current(evacuate.copy)
            if record and record.sources and node in record.sources and len(record.sources) > 1:
                record.sources.remove(node)
                self._objects.drop_copy(evacuate.copy, node)

        if self._current(evacuate.copy) is not None:
            self._objects.wait(ids.object_of(evacuate.copy), self.here(let_go))

    def on_unreachable(self, node: bytes) -> None:
        """Also for a node that has died."""
        for object_id in [each for each in self._locating if each.startswith(node)]:
            del self._locating[object_id]
            self.locate(Locate(object_id))

    def on_node_gone(self, node: bytes) -> None:
        self.on_unreachable(node)
        objects = self._objects
        for copy in sorted(copy for copy in objects.copies if copy.startswith(node)):
            objects.drop_copy(copy, self._post.me)
        stored = [(k, r) for k, r in objects.records.items() if r.value and r.value.kind == STORED]
        for object_id, record in stored:
            if record.sources and node in record.sources:
                record.sources.remove(node)
            if (record.sources == [] or object_id.startswith(node)) and record.holds:
                objects.forget_value(record)

    def awaited_nodes(self) -> set[bytes]:
        for object_id in [each for each in self._locating if each not in self._objects.records]:
            del self._locating[object_id]
        return {object_id[: ids.NODE_BYTES] for object_id in self._locating}

    def explain(self, object_id: bytes) -> Reason | None:
        for copy, pull in self._pulls.items():
            if copy.startswith(object_id):
                nodes = ", ".join(self._cluster.name(node) for node, _ in pull.sources)
                return Reason(f"Its {pull.size:,} bytes are being copied from node {nodes}.")
        return None

    def census(self) -> dict[str, int]:
        return {"pulls": len(self._pulls), "sources": len(self._sources)}
