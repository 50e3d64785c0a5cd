"""A run's folder. Only the driver changes which checkpoints it has.

    run.json                 the format's version, and the list of whole checkpoints
    history/NNNNNNNNN.jsonl  rank 0's metrics, one report a line, from report NNNNNNNNN on
    NAME/                    a checkpoint

A checkpoint exists once `run.json`, which is replaced in one step, lists it. While a folder is
being written or deleted it is listed as `litter`, which the next `open` removes. On a local disk it
is also written under `.partial/` and renamed into place, and renamed away before it is deleted, so
no folder is ever seen half full. Other file systems cannot rename.
"""

import contextlib
import json
import math
import os
import secrets
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from mesh.train import _files
from mesh.train._checkpoint import Checkpoint
from mesh.train._config import CheckpointConfig
from mesh.train._metrics import Metrics, plain, score

VERSION = 1
HISTORY_REPORTS = 100_000  # The latest reports that a Result holds. Older ones stay in the files.
SEGMENT_REPORTS = 10_000  # Reports that wait in memory for a checkpoint. Then they are written.

MANIFEST, HISTORY, PARTIAL = "run.json", "history", ".partial"


@dataclass
class Saved:
    name: str
    report: int  # Counted from 1.
    metrics: Metrics
    becomes: str | None = None  # The name that it is to take once its last bearer is deleted.

    @cached_property
    def _plain_metrics(self) -> Any:
        return plain(self.metrics)

    def entry(self) -> dict[str, Any]:
        metrics = self._plain_metrics
        return {
            "name": self.name,
            "report": self.report,
            "metrics": metrics,
            "becomes": self.becomes,
        }


class RunFolder:
    def __init__(self, filesystem: Any, path: str) -> None:
        self.filesystem, self.path = filesystem, path
        self.local = _files.is_local(filesystem)
        self.saved: list[Saved] = []
        self.history: deque[Metrics] = deque(maxlen=HISTORY_REPORTS)
        self.reports = 0
        self.error: str | None = None
        self.token = f"{path}/{PARTIAL}/{secrets.token_hex(8)}"  # Who sees it shares this disk.
        self._keep = CheckpointConfig()
        self._unwritten: list[Metrics] = []
        self._litter: list[str] = []
        self._draft: tuple[str, str, str] | None = None  # Its folder, name and wanted name.

    def has(self, name: str) -> bool:
        return _files.exists(self.filesystem, f"{self.path}/{name}")

    def checkpoint(self, saved: Saved) -> Checkpoint:
        return Checkpoint(f"{self.path}/{saved.name}", self.filesystem)

    def latest(self) -> Checkpoint | None:
        return self.checkpoint(self.saved[-1]) if self.saved else None

    def ranked(self) -> list[Saved]:
        """The checkpoints from worst to best. Without a score, later is better."""
        key, order = self._keep.checkpoint_score_attribute, self._keep.checkpoint_score_order

        def merit(saved: Saved) -> float:
            value = score(saved.metrics, key, order) if key else None
            return -math.inf if value is None else value

        return sorted(self.saved, key=merit)

    def load(self) -> None:
        """Read what is stored, and change nothing."""
        path = f"{self.path}/{MANIFEST}"
        try:
            manifest = json.loads(_files.read(self.filesystem, path))
            if manifest["version"] != VERSION:
                found = manifest["version"]
                raise ValueError(f"it is in version {found}, and this mesh reads {VERSION}")
            self.saved = [Saved(**entry) for entry in manifest["checkpoints"]]
            self.reports, self.error = manifest["reports"], manifest["error"]
            self._keep, self._litter = CheckpointConfig(**manifest["keep"]), manifest["litter"]
            for name in (*self._litter, *(saved.name for saved in self.saved)):
                check_name(name)
            for first, path in self._segments(HISTORY_REPORTS):
                lines = _files.read(self.filesystem, path).splitlines()
                self.history.extend(map(json.loads, lines[: self.reports + 1 - first]))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} cannot be read as part of a stored run: {error!r}") from error
        for saved in self.saved:
            if saved.becomes and not self.has(saved.name):
                saved.name, saved.becomes = saved.becomes, None
                self._litter = [name for name in self._litter if name != saved.name]
        self.saved = [saved for saved in self.saved if self.has(saved.name)]

    @contextlib.contextmanager
    def open(self, keep: CheckpointConfig) -> Iterator[None]:
        """Take the folder for a run, which goes on from the latest checkpoint in it."""
        self.filesystem.create_dir(f"{self.path}/{HISTORY}")
        with _locked(self.path) if self.local else contextlib.nullcontext():
            if self.has(MANIFEST):
                self.load()
            self._keep, self.error = keep, None
            if self.local:
                _files.remove_folder(self.filesystem, f"{self.path}/{PARTIAL}")
                os.makedirs(self.token)
            self.rewind()
            try:
                yield
            finally:
                self._close()

    def rewind(self) -> None:
        """Forget what came after the latest checkpoint, for it will be done again."""
        self.abandon()
        kept = self.saved[-1].report if self.saved else 0
        for _ in range(min(self.reports - kept, len(self.history))):
            self.history.pop()
        self.reports, self._unwritten = kept, []
        self._store()
        self._sweep()
        for first, path in self._segments():
            if first > kept:
                self.filesystem.delete_file(path)

    def begin(self, wanted: str | None) -> str:
        """Return an empty folder for the files of the next checkpoint."""
        moment = datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")
        wanted = wanted or f"checkpoint_{moment}"
        name = f"{wanted}.{moment}" if self.has(wanted) else wanted
        folder = f"{self.token}/{secrets.token_hex(8)}" if self.local else f"{self.path}/{name}"
        self._litter.append(name)
        self._store()
        self.filesystem.create_dir(folder)
        self._draft = folder, name, wanted
        return folder

    def abandon(self) -> None:
        draft, self._draft = self._draft, None
        if draft is not None:
            with contextlib.suppress(OSError):  # A rank may still write. The next `open` tidies.
                _files.remove_folder(self.filesystem, draft[0])

    def record(self, metrics: Metrics) -> Checkpoint | None:
        """Add a report. It commits the checkpoint that was begun, if one was, and returns it."""
        self.reports += 1
        self.history.append(metrics)
        self._unwritten.append(metrics)
        if self._draft is not None:
            self._commit(*self._draft, metrics)
            return self.latest()
        if len(self._unwritten) >= SEGMENT_REPORTS:
            self._store()
        return None

    def _commit(self, folder: str, name: str, wanted: str, metrics: Metrics) -> None:
        if self.local:
            os.rename(folder, f"{self.path}/{name}")
        self._draft = None
        new = Saved(name, self.reports, metrics, wanted if name != wanted else None)
        replaced = [saved.name for saved in self.saved if wanted in (saved.name, saved.becomes)]
        self.saved = [saved for saved in self.saved if saved.name not in replaced] + [new]
        worst = self.ranked()[: -self._keep.num_to_keep] if self._keep.num_to_keep else []
        dropped = [saved.name for saved in worst if saved is not new]
        self.saved = [saved for saved in self.saved if saved.name not in dropped]
        self._litter = list({*self._litter, *replaced, *dropped, wanted} - {name})
        self._store()
        self._sweep()

    def _sweep(self) -> None:
        """Delete the litter, and give checkpoints the names that this frees."""
        swept, listed = bool(self._litter), {saved.name for saved in self.saved}
        for name in self._litter:
            path = f"{self.path}/{name}"
            if name in listed:
                continue
            if self.local and self.has(name):
                os.rename(path, path := f"{self.token}/{secrets.token_hex(8)}")
            _files.remove_folder(self.filesystem, path)
        self._litter = []
        for saved in self.saved:
            if saved.becomes and self.local and not self.has(saved.becomes):
                os.rename(f"{self.path}/{saved.name}", f"{self.path}/{saved.becomes}")
                saved.name, saved.becomes, swept = saved.becomes, None, True
        if swept:
            self._store()

    def _store(self) -> None:
        if self._unwritten:
            first = self.reports + 1 - len(self._unwritten)
            lines = "".join(f"{json.dumps(plain(metrics))}\n" for metrics in self._unwritten)
            _files.replace(
                self.filesystem, f"{self.path}/{HISTORY}/{first:09}.jsonl", lines.encode()
            )
            self._unwritten = []
        manifest = {
            "version": VERSION,
            "reports": self.reports,
            "error": self.error,
            "keep": plain(vars(self._keep)),
            "checkpoints": [saved.entry() for saved in self.saved],
            "litter": self._litter,
        }
        data = json.dumps(manifest).encode()
        _files.replace(self.filesystem, f"{self.path}/{MANIFEST}", data)

    def _close(self) -> None:
        self.abandon()
        self._store()
        if self.local:
            with contextlib.suppress(OSError):
                _files.remove_folder(self.filesystem, f"{self.path}/{PARTIAL}")

    def _segments(self, latest: int | None = None) -> list[tuple[int, str]]:
        """The history's files with their first reports: all, or those of the `latest` reports."""
        folder = f"{self.path}/{HISTORY}"
        names = _files.names_in(self.filesystem, folder) if self.has(HISTORY) else []
        found = [(int(name[:-6]), f"{folder}/{name}") for name in names if name.endswith(".jsonl")]
        if latest is None:
            return found
        too_old = sum(first <= self.reports - latest for first, _ in found)
        return [segment for segment in found[max(too_old - 1, 0) :] if segment[0] <= self.reports]


def check_name(name: object) -> None:
    reserved = ("", ".", "..", MANIFEST, HISTORY, PARTIAL)
    if not isinstance(name, str) or name in reserved or set(name) & set("/\\\0"):
        raise ValueError(
            f"A checkpoint's name must be that of one folder, other than {MANIFEST}, {HISTORY} and "
            f"{PARTIAL}, not {name!r}."
        )


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(
                f"Another run is using {path}. Give this one another name."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        with contextlib.suppress(OSError):  # A forked child's copy would keep it.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
