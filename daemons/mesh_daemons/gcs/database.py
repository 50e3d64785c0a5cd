"""The GCS's state on disk: one SQLite table of msgpack maps, as `docs/architecture.md` says."""

import os
import sqlite3

from mesh_daemons.gcs.desk import Row
from mesh_daemons.shell.lives import StartError

# Format 2 only added the kinds "logs", "failures" and "scaling", so format 1 needs no conversion.
FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"mesh")
_SCHEMA = f"""
BEGIN;
CREATE TABLE records (kind TEXT, key BLOB, value BLOB NOT NULL, PRIMARY KEY (kind, key));
CREATE TABLE incarnation (number INTEGER NOT NULL);
INSERT INTO incarnation VALUES (0);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Database:
    def __init__(self, path: str) -> None:
        os.makedirs(os.path.dirname(os.path.abspath(path)), mode=0o700, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # It holds users' code and data.
        try:
            self._connection = sqlite3.connect(path, timeout=1)
            self._open(path)
        except sqlite3.Error as error:
            raise StartError(f"cannot use {path} as the GCS's database: {error}") from None

    def _open(self, path: str) -> None:
        execute = self._connection.execute
        execute("PRAGMA locking_mode = EXCLUSIVE")
        if not execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            self._connection.executescript(_SCHEMA)
        if execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise StartError(f"{path} is another program's database")
        if (version := execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
            raise StartError(f"{path} has format {version}, from a later release of mesh than this")
        if version < FORMAT_VERSION:
            execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        execute("PRAGMA journal_mode = WAL")
        execute("PRAGMA synchronous = FULL")

    def next_incarnation(self, at_least: int) -> int:
        with self._connection:
            self._connection.execute(
                "UPDATE incarnation SET number = max(number + 1, ?)", (at_least,)
            )
        return int(self._connection.execute("SELECT number FROM incarnation").fetchone()[0])

    def rows(self) -> list[Row]:
        return self._connection.execute(
            "SELECT kind, key, value FROM records ORDER BY rowid"
        ).fetchall()

    def write(self, journal: dict[tuple[str, bytes], bytes | None]) -> None:
        with self._connection:
            for key, value in journal.items():
                if value is None:
                    self._connection.execute("DELETE FROM records WHERE kind = ? AND key = ?", key)
                else:
                    self._connection.execute("REPLACE INTO records VALUES (?, ?, ?)", (*key, value))

    def back_up(self, path: str) -> None:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        try:
            self._connection.execute("VACUUM INTO ?", (path,))
        except sqlite3.Error as error:
            os.unlink(path)
            raise OSError(str(error)) from None

    def close(self) -> None:
        self._connection.close()
