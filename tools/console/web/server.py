"""The console's web server, which runs in the gateway process's event loop."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from seedline.edge.gateway.process import GatewayClient
from seedline.models.errors import InputError
from seedline.tools.console.listener import ConsoleListener
from seedline.tools.console.web.json_http import build_error_response
from seedline.tools.console.web.operator_api import OperatorApi
from seedline.tools.console.web.report_api import ReportApi
from seedline.tools.console.web.security import SecurityMiddleware
from seedline.tools.console.web.service_api import ServiceApi

_MAX_CONNECTIONS = 200  # leaves file descriptors for the PLC server


class _EmbeddedServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers, because the sorter process decides when the gateway exits."""
        yield


def start_web_server(listener: ConsoleListener, gateway: GatewayClient) -> object:
    """Start serving the console on the socket of `listener`, and return the server's task."""
    config = uvicorn.Config(
        _build_app(listener, gateway),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=_MAX_CONNECTIONS,
    )
    return asyncio.create_task(_EmbeddedServer(config).serve([listener.server_socket]))


def _build_app(listener: ConsoleListener, gateway: GatewayClient) -> ASGIApp:
    routes = [
        *OperatorApi(listener.profile_path, gateway).routes,
        *ReportApi(listener.profile_path, gateway).routes,
        *ServiceApi(listener.profile_path, gateway).routes,
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]
    return SecurityMiddleware(
        Starlette(routes=routes, exception_handlers={HTTPException: _handle_error, InputError: _handle_error}), listener
    )


async def _handle_error(_: Request, error: Exception) -> Response:
    return (
        build_error_response(error.status_code, error.detail)
        if isinstance(error, HTTPException)
        else build_error_response(400, str(error))
    )
