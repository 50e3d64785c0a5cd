"""Reads `pip` and `uv` fields into one form, with requirements files put in place."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[\s=]+)(.+)")


def normalize(installer: str, value: Any) -> dict[str, Any]:
    """`{"packages": [lines], **options}`, or an empty dict if there is nothing to install."""
    fields = dict(value) if isinstance(value, Mapping) else {"packages": value}
    packages = fields.pop("packages")
    if isinstance(packages, str | os.PathLike):
        lines = list(_read(installer, Path(packages).expanduser(), ()))
    else:
        lines = list(_lines("\n".join(packages)))
    options = {key: item for key, item in fields.items() if item is not None}
    return {"packages": list(dict.fromkeys(lines)), **options} if lines else {}


def _lines(text: str) -> Iterator[str]:
    uncommented = "\n".join(_COMMENT.sub("", line) for line in text.splitlines())
    return filter(None, map(str.strip, (uncommented + "\n").replace("\\\n", "").splitlines()))


def _read(installer: str, path: Path, within: tuple[Path, ...]) -> Iterator[str]:
    where = f"The requirements file {path}, in runtime_env[{installer!r}],"
    if path.resolve() in within:
        raise ValueError(f"{where} includes itself.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{where} is not UTF-8 (PowerShell's `>` writes UTF-16).") from None
    except OSError as error:
        advice = (
            "" if within or path.suffix == ".txt" else f" For a package, write [{path.name!r}]."
        )
        raise ValueError(f"{where} cannot be read: {error.strerror}.{advice}") from None
    for line in _lines(text):
        include = _INCLUDE.fullmatch(line)
        if include and "://" not in line and "${" not in line:
            yield from _read(installer, path.parent / include[1], (*within, path.resolve()))
        else:
            yield line
