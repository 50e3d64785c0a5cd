"""Archives that clients upload before they submit. A submission copies them on to the GCS."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from mesh._environments.checks import scheme_of, suffix_of
from mesh._environments.packages import PACKAGE_BYTES
from mesh._wire.limits import GIB, MIB

KEPT_S = 600.0  # After its last use. Then a client must upload it again.
TOTAL_BYTES = 4 * GIB  # On disk. An upload beyond this is refused.


class TooLargeError(Exception):
    pass


class Packages:
    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def _path(self, name: str) -> Path:
        """No part of a client's name for a package reaches the file system."""
        if not (suffix := suffix_of(name)):
            raise ValueError(f"A package must be an archive or a wheel, and {name!r} is neither.")
        if self._folder is None:
            self._folder = tempfile.TemporaryDirectory(prefix="mesh-uploads-")
        digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()
        return Path(self._folder.name, digest + suffix)

    def renew(self, name: str) -> bool:
        """Whether it is here."""
        try:
            os.utime(self._path(name))
        except FileNotFoundError:
            return False
        return True

    async def add(self, name: str, body: AsyncIterator[bytes]) -> None:
        path = self._path(name)
        room = min(PACKAGE_BYTES, TOTAL_BYTES - _sweep(path.parent))
        with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
            async for piece in body:
                if (room := room - len(piece)) < 0:
                    raise TooLargeError(
                        f"A package may hold {PACKAGE_BYTES // MIB} MiB, and those of the last "
                        f"{KEPT_S:g} s {TOTAL_BYTES // GIB} GiB. Leave files out with 'excludes'."
                    )
                draft.write(piece)
            draft.flush()
            with contextlib.suppress(FileExistsError):  # A name says what the content is.
                os.link(draft.name, path)

    def localize(self, runtime_env: Mapping[str, Any]) -> dict[str, Any]:
        """Puts files here in the place of uploads. A client's own paths mean nothing here."""
        local = {name: value for name, value in runtime_env.items() if value is not None}
        if "working_dir" in local:
            local["working_dir"] = self._locate("working_dir", local["working_dir"])
        if "py_modules" in local:
            local["py_modules"] = [self._locate("py_modules", each) for each in local["py_modules"]]
        for installer in local.keys() & {"pip", "uv"}:
            field = local[installer]
            if isinstance(field["packages"] if isinstance(field, dict) else field, str):
                raise ValueError(f"Over HTTP, runtime_env[{installer!r}] lists its requirements.")
        return local

    def _locate(self, field: str, location: str) -> str:
        if not (scheme := scheme_of(location)):
            raise ValueError(
                f"Over HTTP, runtime_env[{field!r}] must be a URL or an uploaded package, not the "
                f"path {location!r}. JobSubmissionClient and `mesh job submit` upload a folder."
            )
        if scheme != "gcs":
            return location
        if not self.renew(name := location.partition("://")[2]):
            raise ValueError(f"{location} has not been uploaded in the last {KEPT_S:g} s.")
        return str(self._path(name))


def _sweep(folder: Path) -> int:
    """Deletes what has not been used for long, and returns the size of the rest."""
    total = 0
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if (status := path.stat()).st_mtime < time.time() - KEPT_S:
                path.unlink()
            else:
                total += status.st_size
    return total
