"""Puts the routes together, behind the guard."""

import importlib
import importlib.util
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from mesh_daemons.dashboard import page_routes
from mesh_daemons.dashboard.context import Context
from mesh_daemons.dashboard.guard import Guard
from mesh_daemons.dashboard.sampling import Sampler

PAGE = Path(__file__).with_name("page")


def build(context: Context, sampler: Sampler) -> ASGIApp:
    routes: list[BaseRoute] = [
        Route("/", _page),
        Route("/healthz", _health),
        Mount("/page", StaticFiles(directory=PAGE)),
        *page_routes.routes(context, sampler),
    ]
    for name in ("job_routes", "metrics"):
        if importlib.util.find_spec(module := f"mesh_daemons.dashboard.{name}"):
            routes += importlib.import_module(module).routes(context)
    return Guard(Starlette(routes=routes), context.secret)


async def _page(_: Request) -> Response:
    return FileResponse(PAGE / "index.html")


async def _health(_: Request) -> Response:
    return PlainTextResponse("ok\n")
