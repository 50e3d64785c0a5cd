"""Typed records to msgpack and back.

A message is a `NamedTuple` given a number by `@message`. A batch is two parallel arrays, numbers
and records, so encoding runs in C. Decoding checks every field against its annotation, with a
function generated for each record on first use: whatever `decode` returns is well typed.
"""

import functools
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgpack

from mesh._wire.limits import BATCH_BYTES

Record = TypeVar("Record")
_Reader = Callable[[Any], Any]
_SCALARS = (bool, bytes, float, int, str)

_numbers: dict[type, int] = {}
_classes: dict[int, type] = {}


class MalformedError(Exception):
    """Bytes or a message that no well-behaved peer sends. It costs the sender its link."""


def message(number: int) -> Callable[[type[Record]], type[Record]]:
    def register(cls: type[Record]) -> type[Record]:
        if _classes.setdefault(number, cls) is not cls:
            raise ValueError(f"{cls.__name__} and {_classes[number].__name__} share {number}")
        _numbers[cls] = number
        return cls

    return register


class Encoder:
    """Encodes batches. It reuses one buffer, so it serves one thread at a time."""

    __slots__ = ("_pack",)

    def __init__(self) -> None:
        self._pack: Callable[[Any], bytes] = msgpack.Packer(
            unicode_errors="backslashreplace", buf_size=4096
        ).pack

    def encode(self, messages: Sequence[Any]) -> bytes:
        if len(messages) == 1:
            return self._pack(((_numbers[type(messages[0])],), messages))
        return self._pack((list(map(_numbers.__getitem__, map(type, messages))), messages))

    def split(self, messages: Sequence[Any]) -> Iterator[bytes]:
        """Batches of about `BATCH_BYTES` at most, unless one message is larger."""
        start, count = 0, 256
        while start < len(messages):
            batch = messages[start : start + count]
            data = self.encode(batch)
            if len(data) > BATCH_BYTES and len(batch) > 1:
                count = max(1, len(batch) * BATCH_BYTES // len(data))
                continue
            start += len(batch)
            yield data


def decode(data: bytes | memoryview) -> list[Any]:
    try:
        numbers, records = msgpack.unpackb(data, use_list=False, strict_map_key=False)
        if len(numbers) == 1 == len(records):
            return [_readers[numbers[0]](records[0])]
        return [_readers[n](record) for n, record in zip(numbers, records, strict=True)]
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise MalformedError(f"undecodable batch: {error!r}") from None


def pack(value: Any) -> bytes:
    """One record, or plain data, on its own."""
    data: bytes = msgpack.packb(value, unicode_errors="backslashreplace")
    return data


def unpack(cls: type[Record], data: bytes) -> Record:
    annotation: Any = cls
    try:
        record: Record = _reader(annotation)(
            msgpack.unpackb(data, use_list=False, strict_map_key=False)
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise MalformedError(f"undecodable {cls.__name__}: {error!r}") from None
    return record


def prepare(*classes: Any) -> None:
    """Generates these records' decoders now, before a fork."""
    for cls in classes:
        _reader(cls)


class _Readers(dict[int, _Reader]):
    def __missing__(self, number: int) -> _Reader:
        reader = self[number] = _reader(_classes[number])
        return reader


_readers = _Readers()


@functools.cache
def _reader(annotation: Any) -> _Reader:
    """A function that returns decoded data as the annotated type, or raises TypeError."""
    if annotation is Any:
        return lambda value: value
    if hasattr(annotation, "_fields"):
        return _record_reader(annotation)
    origin, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return _union_reader(parts)
    readers = [_reader(part) for part in parts if part is not ...]

    def read(value: Any) -> Any:
        if type(value) is not origin and not (origin is float and type(value) is int):
            raise TypeError(f"expected {annotation}, got {type(value).__name__}")
        if origin is dict:
            return {readers[0](key): readers[1](item) for key, item in value.items()}
        if not readers:
            return value
        if parts[-1] is ...:
            return tuple(map(readers[0], value))
        return tuple(reader(item) for reader, item in zip(readers, value, strict=True))

    if origin is not tuple or parts[-1] is not ... or parts[0] not in _SCALARS:
        return read
    only = {parts[0]}
    return lambda value: (
        value if type(value) is tuple and only.issuperset(map(type, value)) else read(value)
    )


def _union_reader(parts: tuple[Any, ...]) -> _Reader:
    plain = {part for part in parts if part in _SCALARS or part is types.NoneType}
    otherwise = _reader(next((part for part in parts if part not in plain), parts[0]))
    return lambda value: value if type(value) in plain else otherwise(value)


def _record_reader(cls: Any) -> _Reader:
    scope: dict[str, Any] = {"_cls": cls, "_new": tuple.__new__}
    fields = "".join(f"f{at}, " for at in range(len(cls._fields)))
    lines = [
        "def read(record):",
        "    if type(record) is not tuple: raise TypeError('expected a ' + _cls.__name__)",
        f"    ({fields}) = record",
    ]
    for at, annotation in enumerate(cls.__annotations__.values()):
        scope[f"read{at}"] = _reader(annotation)
        if annotation in _SCALARS:
            unusual = f"type(f{at}) is not {annotation.__name__}"
        elif typing.get_args(annotation)[-1:] == (...,):
            unusual = f"f{at} != ()"
        else:
            unusual = "True"
        lines.append(f"    if {unusual}: f{at} = read{at}(f{at})")
    lines.append(f"    return _new(_cls, ({fields}))")
    exec("\n".join(lines), scope)
    reader: _Reader = scope["read"]
    return reader
