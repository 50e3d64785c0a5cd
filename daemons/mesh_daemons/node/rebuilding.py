"""Has the task that made a lost object run again, or says why it cannot."""

from mesh._wire import ids
from mesh._wire.tasks import CRASHED, TASK, Abort, Done
from mesh._wire.values import Fault, Value
from mesh_daemons.node.objects import Objects, lost
from mesh_daemons.node.post import Post
from mesh_daemons.node.records import Task
from mesh_daemons.node.tasks import Tasks


class Rebuilding:
    def __init__(self, post: Post, objects: Objects, tasks: Tasks) -> None:
        self._post, self._objects, self._tasks = post, objects, tasks

    def on_missing(self, object_id: bytes) -> None:
        record, task_id = self._objects.records.get(object_id), ids.task_of(object_id)
        if record is None or record.value is not None:
            return
        maker, running = self._tasks.lineage.maker(object_id), self._tasks.table.get(task_id)
        if running is None:
            if maker is None or not maker.may_retry():
                self._objects.resolve(object_id, _beyond_rebuilding(object_id, maker))
                return
            # One level deeper, so that it never waits behind the tasks that wait for it.
            submit = maker.submit._replace(depth=maker.submit.depth + 1, parent=b"")
            maker.failures += 1
            self._tasks.begin(submit, maker.plan, failures=maker.failures)
        elif running.has_yielded(ids.index_of(object_id)):
            # Its end cannot be waited for: it may have none, or be waiting for this very reader.
            if running.plan.options.kind != TASK or not running.may_retry():
                self._objects.resolve(object_id, _beyond_rebuilding(object_id, maker))
                return
            self._start_over(running)
        self._tasks.wanted.setdefault(task_id, []).append(object_id)

    def _start_over(self, task: Task) -> None:
        node, key = self._tasks.node_of(task), (task.submit.task, task.attempt)
        fault = Fault("ObjectLostError", f"An item of the {task.plan.title} was lost.")
        self._post.send(node, Abort(*key, False, False, fault))
        self._tasks.on_done(node, Done(*key, CRASHED, (fault.value(),)))


def _beyond_rebuilding(object_id: bytes, maker: Task | None) -> Value:
    if maker is None:
        cause = (
            "no copy is left, and no task can make it again (it was put, freed, made by an actor "
            "or by a task with no retries left, or its lineage was dropped)"
        )
        return lost(object_id, cause)
    cause = f"no copy is left, and the {maker.plan.title} that made it has no retries left"
    return lost(object_id, cause, "ObjectReconstructionFailedError")
