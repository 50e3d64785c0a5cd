"""The ASGI app in a proxy: it finds each request's application and sends the request there."""

import asyncio
import json
from time import monotonic
from typing import Any

from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from mesh._lowlevel import on_ready
from mesh._metrics import before_each_report
from mesh.serve import _responses
from mesh.serve._call import Call, Kind
from mesh.serve._home import Home
from mesh.serve._limits import CONNECTIONS, HELD_BODY_BYTES, WINDOW_BYTES
from mesh.serve._logs import logger
from mesh.serve._meters import RouteMeter, collect_proxy
from mesh.serve._relay import Client, RefusedError, relay
from mesh.serve._specs import DeploymentID, WholeResponse

_ASGI = {"version": "3.0", "spec_version": "2.4"}
_NOTABLE = frozenset(
    {
        b"content-length",
        b"transfer-encoding",
        b"x-request-id",
        b"x-forwarded-for",
        b"x-forwarded-proto",
        b"serve_multiplexed_model_id",
        b"serve-multiplexed-model-id",
    }
)


class Gateway:
    def __init__(self, home: Home, options: dict[str, Any]) -> None:
        self._home = home
        self._root_path: str = options["root_path"].rstrip("/")
        self._timeout_s: float | None = options["request_timeout_s"]
        self._max_body_bytes: int = options["max_body_bytes"]
        self._routes: dict[str, DeploymentID] = {}
        self._prefixes: list[tuple[str, str, DeploymentID, RouteMeter]] = []  # The longest first.
        self._unrouted = RouteMeter("", "")
        self._held_bytes = 0
        self._trust_forwarder = ProxyHeadersMiddleware(_do_nothing)
        self.draining = False
        before_each_report(collect_proxy)

    def set_routes(self, routes: dict[str, DeploymentID]) -> None:
        self._routes = routes
        stems = sorted(((p.rstrip("/"), each) for p, each in routes.items()), reverse=True)
        self._prefixes = [
            (stem, f"{stem}/", each, RouteMeter(each.app_name, stem or "/")) for stem, each in stems
        ]

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        connection = scope.pop("state")["connection"]
        client, began = Client(receive, send, scope["type"] == "http", self._unrouted), monotonic()
        task = asyncio.current_task()
        assert task is not None
        timer = None
        if client.is_http:
            if connection.transport.is_closing():
                return
            connection.handler = task
            if self._timeout_s:
                timer = self._home.loop.call_later(self._timeout_s, task.cancel)
        try:
            response = await self._handle(scope, client, len(connection.connections))
        except asyncio.CancelledError:  # The client has left, or the time is up.
            response = _responses.whole(408, b"The request timed out.")
        except RefusedError as refusal:
            response = _responses.whole(refusal.status, str(refusal).encode())
        except Exception as error:
            response = _responses.for_error(error)
            if response[0] == 500:
                logger.error("The request for %r failed: %s", scope["path"], error)
        finally:
            connection.handler = None
            if timer is not None:
                timer.cancel()
        client.meter.record(client.status if response is None else response[0], began)
        if response is None:
            return
        if not client.answering:
            await client.answer(*response)
        elif client.is_http:  # Only a broken connection can now say that the response is cut short.
            connection.cycle.disconnected = True
            connection.transport.close()

    async def _handle(
        self, scope: dict[str, Any], client: Client, connections: int
    ) -> WholeResponse | None:
        """Returns the response, unless it has been sent."""
        if connections > CONNECTIONS:
            response = _responses.whole(503, b"The server has too many connections.")
            response[1].append((b"connection", b"close"))
            return response
        path = self._path_below_root(scope) if self._root_path else scope["path"]
        if path in ("/-/healthz", "/-/routes"):
            return self._about(path)
        for stem, below, deployment, meter in self._prefixes:
            if path.startswith(below) or path == stem:
                client.meter = meter
                scope["root_path"], scope["asgi"] = self._root_path + stem, _ASGI
                return await self._forward(deployment, scope, client)
        raise RefusedError(404, f"Path {path!r} not found. /-/routes lists the routes.")

    def _path_below_root(self, scope: dict[str, Any]) -> str:
        """A reverse proxy may have taken the root path off, or not. ASGI wants it on."""
        root, path = self._root_path, scope["path"]
        if path == root or path.startswith(f"{root}/"):
            return str(path[len(root) :] or "/")
        scope["path"], scope["raw_path"] = root + path, root.encode() + scope["raw_path"]
        return str(path)

    def _about(self, path: str) -> WholeResponse:
        if self.draining:
            return _responses.whole(503, b"This proxy is stopping.")
        if path == "/-/healthz":
            return _responses.whole(200, b"success")
        routes = {prefix: each.app_name for prefix, each in self._routes.items()}
        return _responses.whole(200, json.dumps(routes).encode(), _responses.JSON)

    async def _forward(
        self, deployment: DeploymentID, scope: dict[str, Any], client: Client
    ) -> WholeResponse | None:
        headers = {name: text for name, text in scope["headers"] if name in _NOTABLE}
        name = self._home.request_ids.next()
        client.request_id = headers.get(b"x-request-id") or name.encode()
        model_id, length = b"", 0 if client.is_http else None
        if headers:
            model_id = headers.get(b"serve_multiplexed_model_id", b"")
            model_id = headers.get(b"serve-multiplexed-model-id", model_id)
            if client.is_http:
                length = self._whole_length(headers)
            if b"x-forwarded-for" in headers or b"x-forwarded-proto" in headers:
                await self._trust_forwarder(scope, _do_nothing, _do_nothing)  # type: ignore[arg-type]
        self._held_bytes += length or 0
        try:
            body = None if length is None else await _read(client) if length else b""
            router = self._home.routers.get(deployment) or self._home.router(deployment)
            ids = client.request_id.decode("latin-1"), model_id.decode(errors="replace")
            call = Call(router, Kind.HTTP, name, *ids, (scope, body), {})
            return await self._exchange(
                call, client, self._max_body_bytes if body is None else None
            )
        finally:
            self._held_bytes -= length or 0

    def _whole_length(self, headers: dict[bytes, bytes]) -> int | None:
        """The length of the body, or None if it is to be streamed."""
        if b"transfer-encoding" in headers:
            return None
        length = int(headers.get(b"content-length", 0))
        if length > self._max_body_bytes:
            raise RefusedError(413, f"The request's body exceeds {self._max_body_bytes} bytes.")
        if length > WINDOW_BYTES:
            return None
        if self._held_bytes + length > HELD_BODY_BYTES:
            raise RefusedError(503, "The server holds too many request bodies.")
        return length

    async def _exchange(
        self, call: Call, client: Client, push_bytes: int | None
    ) -> WholeResponse | None:
        call.router.submit(call)
        complete = False
        try:
            await call.ended()
            if call.error is not None:
                raise call.error
            if call.value is not None:
                return call.value  # type: ignore[no-any-return]
            assert call.target is not None
            complete = await relay(call.target.actor, call.method, client, push_bytes)
            return None if complete else _responses.whole(500, b"Internal Server Error")
        finally:
            if call.target is not None or not call.done:
                _close(call, complete)


def _close(call: Call, complete: bool) -> None:
    if not complete and (target := call.target) is not None:
        # If the answer is still on its way, the exchange may not exist yet: abort it afterwards.
        on_ready(call.ref, lambda _: target.actor.abort.remote(call.method))
    if call.done:
        call.router.release(call)
    else:
        call.cancel()


async def _read(client: Client) -> bytes:
    body, more = bytearray(), True
    while more:
        message = await client.receive()
        body += message["body"]
        more = message["more_body"]
    return bytes(body)


async def _do_nothing(*_: Any) -> None:
    pass
