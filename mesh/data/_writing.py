"""Blocks to Parquet files. A file is written under a hidden name, and renamed when whole."""

from __future__ import annotations

import inspect
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

import mesh
from mesh.data import _columns, _execution, _parts, _paths
from mesh.data._blocks import Table
from mesh.data._placement import Placement
from mesh.data._plan import Plan

MODES = ("append", "overwrite", "ignore", "error")


class Target:
    def __init__(self, path: Any, filesystem: Any, mode: str, arrow: dict[str, Any]) -> None:
        from pyarrow import parquet

        if mode not in MODES:
            raise ValueError(f"mode must be one of {MODES}, not {mode!r}.")
        if unknown := arrow.keys() - inspect.signature(parquet.write_table).parameters.keys():
            raise TypeError(f"mesh.data's write_parquet() does not take {', '.join(unknown)}.")
        self._filesystem, self._directory = _paths.resolve(path, filesystem)
        self._mode, self._arrow = mode, arrow
        self._replaced: list[str] = []

    def prepare(self, create: bool) -> bool:
        """Make the directory, and say whether to write."""
        if create:
            self._filesystem.create_dir(self._directory)
        if self._mode == "append":
            return True
        present = [info.path for info in _paths.visible(self._filesystem, self._directory)]
        if present and self._mode == "error":
            raise ValueError(f"{self._directory} already holds files, and mode is 'error'.")
        self._replaced = present
        return not present or self._mode == "overwrite"

    def write(self, plan: Plan, rows: int, width: int | None, options: Mapping[str, Any]) -> None:
        placement, task = Placement(), mesh.remote(_write)
        prefix = uuid.uuid4().hex
        running: list[Any] = []
        with closing(_execution.run(plan)) as stream:
            for index, bundle in enumerate(filter(_parts.count, _parts.at_least(stream, rows))):
                if len(running) >= (width or placement.width(options)):
                    done, running = mesh.wait(running)
                    mesh.get(done)
                file = self._filesystem, self._directory, f"{prefix}_{index:08}.parquet"
                placed = task.options(**placement.place(options, bundle[0].node))
                running.append(placed.remote(*file, self._arrow, *_parts.as_arguments(bundle)))
        mesh.get(running)
        for path in self._replaced:
            self._filesystem.delete_file(path)


def _write(
    filesystem: Any,
    directory: str,
    name: str,
    arrow: dict[str, Any],
    spans: Sequence[tuple[int, int]],
    *tables: Table,
) -> None:
    from pyarrow import parquet

    table = _without_objects(_parts.from_arguments(spans, tables))
    parquet.write_table(table, f"{directory}/.{name}", filesystem=filesystem, **arrow)
    filesystem.move(f"{directory}/.{name}", f"{directory}/{name}")


def _without_objects(table: Table) -> Table:
    """Turn arrays of differing shapes into nested lists, and refuse other pickled columns."""
    for index, field in enumerate(table.schema):
        if isinstance(field.type, _columns.ObjectType):
            values = _columns.to_list(table[index])
            try:
                plain = pa.array([v.tolist() if isinstance(v, np.ndarray) else v for v in values])
            except _columns.NOT_ARROW as error:
                raise ValueError(
                    f"Column {field.name!r} holds Python objects that Parquet has no type for: "
                    f"{error}. Convert or drop it."
                ) from error
            table = table.set_column(index, field.name, plain)
    return table
