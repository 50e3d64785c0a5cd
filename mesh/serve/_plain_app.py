"""HTTP for a deployment without an ASGI app: `__call__` gets a request, and returns a value."""

import inspect
import json
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from mesh.serve._responses import JSON, TEXT, whole
from mesh.serve._servable import Servable
from mesh.serve.exceptions import ServeError


class PlainApp:
    def __init__(self, servable: Servable) -> None:
        self._servable = servable
        self._takes_request: bool | None = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        if self._takes_request is None:
            method = self._servable.method("__call__")
            self._takes_request = bool(inspect.signature(method).parameters)
        args = (_Request(scope, receive, send),) if self._takes_request else ()
        result = await self._servable.invoke("__call__", args, {})
        if type(result) is str:
            status, headers, body = whole(200, result.encode(), TEXT)
        elif result is None or isinstance(result, bytes):
            status, headers, body = whole(200, result or b"", b"text/plain")
        elif isinstance(result, Response):
            await result(scope, receive, send)
            return
        elif inspect.isgenerator(result) or inspect.isasyncgen(result):
            await StreamingResponse(self._servable.iterate(result))(scope, receive, send)
            return
        else:
            status, headers, body = whole(200, _to_json(result).encode(), JSON)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})


class _Request(Request):
    """Can be passed on through a handle."""

    def __reduce__(self) -> tuple[Any, ...]:
        body = getattr(self, "_body", self.scope["mesh.body"])
        if body is None:
            raise ServeError(
                "This request's body is streamed. Call `await request.body()` before you pass the "
                "request to a handle."
            )
        return _rebuild_request, ({**self.scope, "mesh.body": body},)


def _rebuild_request(scope: dict[str, Any]) -> Request:
    request = _Request(scope)
    request._body = scope["mesh.body"]
    return request


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # Arrays, tensors and their scalars.
        return value.tolist()
    if type(value).__name__ == "DataFrame":
        return value.to_dict(orient="records")
    from fastapi.encoders import jsonable_encoder

    return jsonable_encoder(value)


_to_json = json.JSONEncoder(separators=(",", ":"), default=_plain).encode
