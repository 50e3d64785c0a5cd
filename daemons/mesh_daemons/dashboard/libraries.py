"""What Serve and Train publish in the GCS, as the page needs it."""

import math
import time
from typing import Any

import msgpack

from mesh._state import State

VERSION = 1  # Of both kinds of record. Any other is counted as unreadable.
TRAIN_SILENCE_S = 45.0  # A live run publishes every 15 s. After this long, its driver has gone.
_LIVE = ("SCHEDULING", "RUNNING", "RESTARTING")


def serve_status(cluster: State) -> dict[str, Any]:
    packed = cluster.kv_get("serve", b"status")
    record = packed and _unpack(packed)
    unreadable = int(bool(packed) and not record)
    return {"applications": {}, "proxies": {}, **(record or {}), "unreadable": unreadable}


def training_runs(cluster: State, offset: int, limit: int) -> dict[str, Any]:
    """Newest first, and without their curves."""
    keys = sorted(cluster.kv_keys("train"), reverse=True)
    runs = [_run(cluster, key) for key in keys[offset : offset + limit]]
    rows = [run | {"history": None} for run in runs if run]
    return {"rows": rows, "total": len(keys), "unreadable": len(runs) - len(rows)}


def training_run(cluster: State, run_id: str) -> dict[str, Any] | None:
    return _run(cluster, run_id.encode())


def _run(cluster: State, key: bytes) -> dict[str, Any] | None:
    if not (run := _unpack(cluster.kv_get("train", key) or b"")):
        return None
    if run["state"] in _LIVE and time.time() - run["updated"] > TRAIN_SILENCE_S:
        run |= {"state": "LOST", "detail": "Its driver has stopped reporting."}
    run["metrics"] = _for_json(run["metrics"])
    run["history"] = [(report, at, _for_json(metrics)) for report, at, metrics in run["history"]]
    return run


def _for_json(metrics: dict[str, float]) -> dict[str, float | str]:
    """JSON has no NaN, and a loss that has diverged is what its owner most needs to see."""
    return {name: n if math.isfinite(n) else str(n) for name, n in metrics.items()}


def _unpack(packed: bytes) -> dict[str, Any] | None:
    try:
        record = msgpack.unpackb(packed)
    except ValueError:
        return None
    return record if isinstance(record, dict) and record.get("version") == VERSION else None
