"""Tasks that are kept so that their lost results can be made again.

An entry lives while one of its results is held, or a kept task has one as an argument. It keeps its
function and small arguments, but not the results of other tasks: those are made again in turn.
"""

from mesh._wire import ids
from mesh._wire.values import INLINE
from mesh_daemons.node.objects import Objects
from mesh_daemons.node.records import RECORD_BYTES, Task

# Past this, the oldest entries go, and their results can no longer be rebuilt.
LINEAGE_BYTES = 256 << 20


class _Entry:
    __slots__ = ("held", "parents", "results", "size", "task", "users")

    def __init__(self, task: Task, size: int, held: tuple[bytes, ...]) -> None:
        self.task, self.size, self.held = task, size, held
        self.results: set[bytes] = set()  # Those that have records.
        self.parents: list[_Entry] = []
        self.users = 0


class Lineage:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._entries: dict[bytes, _Entry] = {}
        self._bytes = 0

    def keep(self, task: Task, results: list[bytes]) -> None:
        """Call it while the task still holds its arguments."""
        results = [each for each in results if each in self._objects.records]
        entry = self._entries.get(task.submit.task)
        if entry is None and results and task.may_retry():
            entry = self._entries[task.submit.task] = self._new_entry(task)
        if entry is not None:
            entry.task = task
            for object_id in results:
                self._track(entry, object_id)
        while self._bytes > LINEAGE_BYTES and self._entries:
            self._drop(next(iter(self._entries.values())))

    def _new_entry(self, task: Task) -> _Entry:
        submit, records = task.submit, self._objects.records
        held, size = list(task.plan.held), RECORD_BYTES + len(submit.args)
        parents: list[_Entry] = []
        for at, object_id in enumerate(submit.dependencies):
            value, parent = records[object_id].value, self._entries.get(ids.task_of(object_id))
            if parent is not None:
                parent.users += 1
                parents.append(parent)
            elif value and not value.refs and (value.kind == INLINE or at == len(submit.places)):
                held.append(object_id)
                size += len(value.data) + value.size
        entry = _Entry(task, size, tuple(held))
        entry.parents = parents
        self._objects.hold(held)
        self._bytes += size
        return entry

    def _track(self, entry: _Entry, object_id: bytes) -> None:
        record = self._objects.records[object_id]
        record.tracked, record.rebuildable = True, entry.task.may_retry()
        entry.results.add(object_id)

    def review(self, task: Task) -> None:
        """After the task has used a retry, which may have been its last."""
        if (entry := self._entries.get(task.submit.task)) is not None:
            for object_id in entry.results & self._objects.records.keys():
                self._track(entry, object_id)

    def maker(self, object_id: bytes) -> Task | None:
        entry = self._entries.get(ids.task_of(object_id))
        if entry is None:
            return None
        self._track(entry, object_id)
        return entry.task

    def on_freed(self, object_id: bytes) -> None:
        entry = self._entries.get(ids.task_of(object_id))
        if entry is None or object_id not in entry.results:
            return
        if object_id in self._objects.records:  # Held again since.
            self._track(entry, object_id)
            return
        entry.results.remove(object_id)
        if not entry.results and not entry.users:
            self._drop(entry)

    def _drop(self, entry: _Entry) -> None:
        dropping = [entry]
        while dropping:
            entry = dropping.pop()
            if self._entries.get(entry.task.submit.task) is not entry:
                continue
            del self._entries[entry.task.submit.task]
            self._bytes -= entry.size
            for object_id in entry.results:
                if (record := self._objects.records.get(object_id)) is not None:
                    record.rebuildable = False
            self._objects.release(entry.held)
            for parent in entry.parents:
                parent.users -= 1
                if not parent.users and not parent.results:
                    dropping.append(parent)
            entry.parents = []

    def census(self) -> dict[str, int]:
        return {"lineage": len(self._entries)}
