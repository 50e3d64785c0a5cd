"""Knows what really happened, and holds the cluster to its guarantees."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import msgpack

from mesh._wire import ids
from mesh._wire.events import Lost
from mesh._wire.limits import UNITS
from mesh._wire.shortcuts import DIRECT, PER_PROCESS
from mesh._wire.tasks import CALL, CREATION, Options
from mesh._wire.values import RAISED, STORED, fault_in
from mesh_daemons.node import calls, plans
from tests.simulation.world import ensure


@dataclasses.dataclass
class Work:
    """A put, task, call or actor: first what it is to do, then what became of it."""

    id: bytes
    options: Options | None
    dependencies: tuple = ()
    refs: tuple = ()
    takes_s: float = 0.0
    size: int = 0  # Of each result in the store; 0 for inline ones.
    items: int = 0
    concurrency: int = 0
    watched: bool = False
    stubborn: bool = False  # It ignores interrupts.
    misdeed: str = ""  # What it does in its first `bad_runs`.
    bad_runs: int = 0
    body: Callable | None = None
    returned: Callable | None = None  # Chooses the refs inside its results.

    parent: bytes = b""
    creator: bytes = b""
    caller: Any = None
    number: int = 0
    detached: bool = False
    cancelled: bool = False
    failed: bool = False
    runs: int = 0
    raised: int = 0
    crashes: int = 0
    kills: int = 0


class Oracle:
    def __init__(self, cluster):
        self._cluster = cluster
        self.work, self.groups, self._made = {}, {}, {}
        self.seen = Counter()  # What the run has exercised.
        self.awaited = {}  # The object that each waiting scope wants.
        self.ended_jobs, self.removed_groups, self.code, self.unborn = set(), set(), set(), set()
        self.shortcuts = set()
        self.kept, self.on_activity = False, lambda node: None
        self.troubled = set()  # Machines that a fault has silenced for a while, or for good.
        self.gone, self.dead = set(), set()  # Nodes that ended; and not by finishing a drain.
        self.drain_deadlines = {}
        self.outages = self.shortages = self.crashes_at_start = 0
        self._holders = defaultdict(dict)  # By home, then by object: a process for each ref.
        self._had = defaultdict(set)  # The objects that each node has ever had a record of.

    # What is told as it happens

    def on_gain(self, process, object_id):
        held = self._holders[object_id[: ids.NODE_BYTES]]
        held.setdefault(object_id, []).append(process)

    def on_drop(self, process, object_id):
        held = self._holders[object_id[: ids.NODE_BYTES]]
        held[object_id].remove(process)
        if not held[object_id]:
            del held[object_id]

    def on_process_ended(self, process):
        for held in self._holders.values():
            for object_id, holders in list(held.items()):
                holders[:] = [holder for holder in holders if holder is not process]
                if not holders:
                    del held[object_id]

    def on_made(self, copy, size, refs):
        self._made[copy] = size, refs

    def on_crash(self, worker):
        self.crashes_at_start += not worker.has_finished_one
        for task in {worker.actor, *(task for task, _ in worker.running)} - {b""}:
            self.work[task].crashes += 1

    def on_node_ended(self, node, reason):
        self.gone.add(node.id)
        deadline = self.drain_deadlines.get(node.id, 0)
        if "was drained" in reason and self._cluster.world.now < deadline:
            self.seen["drained in time"] += 1
        else:
            self.dead.add(node.id)

    def on_declared_dead(self, name, cause):
        node = self._cluster.nodes[name]
        silenced = node.host.name in self.troubled or "stayed down" in cause
        ensure(not node.alive or silenced, "a healthy node was declared dead:", name, cause)
        if node.alive:
            self.seen["declared dead while running"] += 1
            self.gone.add(name)
            self.dead.add(name)

    def on_link_event(self, name, peer, event):
        ends = [end[-ids.NODE_BYTES :] for end in (name, peer)]
        if type(event) is Lost:
            ensure(self.gone.intersection(ends), "a link broke for good:", name, peer, event)
        elif not event.reachable:
            ensure(self.troubled or self.gone, "a healthy link went down:", name, peer)
        self.outages += ids.GCS not in ends and (type(event) is Lost or not event.reachable)

    # Safety

    def after_step(self, node):
        parts = node.parts
        node.manager.machine.check()
        for worker in parts.workers.by_session.values():
            ensure(len(worker.shortcuts) <= PER_PROCESS, "too many shortcuts to", worker.id)
            adopted = sum(attempt == DIRECT for _, attempt in worker.attempts)
            ensure(
                len(worker.attempts) - adopted <= plans.MOST_AHEAD,
                "too much was sent ahead:",
                worker.id,
            )
        for callee in parts.calls._callees.values():
            most = calls.WINDOW + self.work[callee.actor].concurrency
            sent = sum(task.attempt != DIRECT for task in callee.flying)
            ensure(sent <= most, "calls passed their window:", callee.actor)
        records = parts.objects.records
        had, held = self._had[node.id], self._holders[node.id]
        had.update(records)
        for object_id in sorted((held.keys() - records - self.unborn) & had):
            # A ref may lose its race with the death of the node that it came from.
            raced = any(object_id in self._had[dead] for dead in self.dead)
            excused = raced or all(map(self._is_doomed, held[object_id]))
            ensure(excused, "freed while held:", object_id, "by", *held[object_id])

    def _is_doomed(self, process):
        """It has been given up, and only has yet to be stopped."""
        worker = process.node.parts.workers.by_session.get(process.channel)
        if process.node.id in self.dead or worker is None:
            return process.node.id in self.dead
        return worker.fault is not None or any(map(self._is_abandoned, process.running))

    def _is_abandoned(self, key):
        task = self._cluster.nodes[key[0][: ids.NODE_BYTES]].parts.tasks.table.get(key[0])
        return self.outages and (task is None or task.attempt != key[1])

    def on_start(self, worker, scope):
        work, options = scope.work, scope.work.options
        worker.world.note(worker, "starts", work.id, scope.run.attempt)
        work.runs += 1
        self.on_activity(worker.node)
        self.seen[("task", "actor", "call")[options.kind] + " again" * (work.runs > 1)] += 1
        # A detached actor is placed anew, at no cost in restarts, if its placer dies.
        allowed = options.retries + 1 + len(self.gone) * work.detached
        ensure(options.retries < 0 or work.runs <= allowed, "it ran too often:", work.id)
        if options.kind == CALL:
            self._check_call(worker, work)
        else:
            self._check_resources(worker)

    def _check_call(self, worker, work):
        ensure(worker.actor == work.options.actor, "a call reached another actor:", work.id)
        ensure(len(worker.running) <= max(work.options.concurrency, 1), "too many calls at once")
        if not work.options.concurrency and not work.raised:
            last = worker.last_call.get(work.caller, 0)
            ensure(last < work.number, "a call ran out of order:", work.id)
            worker.last_call[work.caller] = work.number

    def _check_resources(self, starter):
        """A task that wakes takes its CPU back at once, so those that have lent do not count."""
        settings, cpus, gpus = starter.node.host.settings, 0, Counter()
        for worker in starter.node.pool.workers.values():
            task = worker.actor or next((task for task, _ in worker.running), None)
            if task and worker.alive:
                shape = dict(self.work[task].options.demand.shape)
                cpus += 0 if worker.has_lent else shape.get("CPU", 0)
                gpus.update(dict.fromkeys(worker.devices, min(shape.get("GPU", 0), UNITS)))
        fits = cpus <= settings.num_cpus * UNITS and max(gpus.values(), default=0) <= UNITS
        ensure(fits, "resources are oversubscribed on", starter.node)

    # Values and errors

    def on_value(self, object_id, value):
        copy = value.data if value.kind == STORED else msgpack.unpackb(value.data)
        right = ids.object_of(copy) == object_id and self._made[copy] == (value.size, value.refs)
        ensure(right, "a wrong value for", object_id, value)
        self.seen["value"] += 1

    def on_stream_end(self, task, position):
        work = self.work[task]
        ensure(position > work.items or work.failed, "a stream ended early:", task)
        self.seen["stream"] += 1

    def on_error(self, process, object_id, value):
        if self._is_doomed(process):
            return
        task = ids.task_of(object_id)
        sources = self._sources(task)
        if value.kind == RAISED:
            kind, origin = "TaskError", self.work[msgpack.unpackb(value.data)]
            spent = origin.misdeed == "raise" or self._has_spent_retries(origin)
            justified, text = origin.raised and spent and origin.id in sources, ""
        else:
            kind, text = fault_in(value)[:2]
            justified = any(self._justifies(kind, work) for work in sources.values())
            justified = justified and (self.dead or "handles to it were dropped" not in text)
        ensure(justified, "no fault justifies this error of", object_id, kind, text)
        self.seen[kind] += 1
        self.work[task].failed = True

    def _sources(self, task):
        """The work whose failure may become this one's."""
        found, queue = {}, [task]
        for each in queue:
            if each not in found:
                work = found[each] = self.work[each]
                queue += map(ids.task_of, work.dependencies)
                if work.options is not None and work.options.kind == CALL:
                    queue.append(work.options.actor)
        return found

    def _has_spent_retries(self, work):
        blows = self.outages + len(self.gone) + self.shortages + self.crashes_at_start
        if work.options.kind == CALL:
            actor = self.work[work.options.actor]
            blows += actor.kills + self._overruns(actor)
        elif work.options.kind == CREATION:
            blows += self._overruns(work)
        rebuilds = work.runs if self.outages or self.gone else 0
        return (
            0 <= work.options.retries < blows + rebuilds + work.crashes + work.raised + work.kills
        )

    def _overruns(self, actor):
        """Calls that it may take killing the actor to stop."""
        timed = (each.options for each in self.work.values() if each.options)
        return sum(options.actor == actor.id and options.timeout_s > 0 for options in timed)

    def _justifies(self, kind, work):
        options, home = work.options, work.id[: ids.NODE_BYTES]
        match kind:
            case "ObjectStoreFullError" | "OutOfDiskError":
                return self.seen["disk refused"]
            case "OwnerDiedError":
                return home in self.dead
            case "ObjectLostError" | "ObjectReconstructionFailedError":
                return self.dead or self.outages
            case "PeerUnreachableError" | "ActorUnreachableError":
                return self.outages
        if options is None:
            return False
        match kind:
            case "TaskCancelledError":
                return self._is_cancelled(work) or self._job_is_over(options.job)
            case "TaskTimeoutError":
                return options.timeout_s
            case "WorkerCrashedError":
                return (work.crashes or self.crashes_at_start) and self._has_spent_retries(work)
            case "NodeDiedError":
                return self.gone and self._has_spent_retries(work)
            case "OutOfMemoryError":
                return self.shortages
            case "TaskUnschedulableError" | "ActorUnschedulableError":
                return options.demand.node in self.gone and not options.demand.soft
            case "TaskPlacementGroupRemoved" | "ActorPlacementGroupRemoved":
                return self._group_is_over(options.demand.group)
            case "ActorUnavailableError":
                return options.kind == CALL and self._has_spent_retries(work)
            case "ActorDiedError":
                return options.kind == CREATION and self._may_have_died(work)
        return False

    def _is_cancelled(self, work):
        return work.cancelled or (work.parent and self._is_cancelled(self.work[work.parent]))

    def _job_is_over(self, job):
        return job in self.ended_jobs or job[: ids.NODE_BYTES] in self.dead

    def _group_is_over(self, group):
        over = group in self.removed_groups or self._job_is_over(group[: ids.SESSION_BYTES])
        return group and over

    def _may_have_died(self, actor):
        options, creator = actor.options, self.work.get(actor.creator)
        return (
            actor.failed
            or actor.kills >> 30
            or self._has_spent_retries(actor)
            or (not actor.detached and actor.id[: ids.NODE_BYTES] in self.dead)
            or (not actor.detached and self._job_is_over(options.job))
            or self._group_is_over(options.demand.group)
            or (creator and self._has_lost_a_life(creator))
        )

    def _has_lost_a_life(self, actor):
        return self._cluster.gcs.machine.actors.table[actor.id].cause is not None
