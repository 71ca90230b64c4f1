"""The application, and the thread that serves it."""

import logging
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from stream_adapters import AdapterError
from stream_engine.errors import RunError, UsageError
from stream_engine.monitoring import health
from stream_engine.monitoring.prometheus import Shared, exposition
from stream_engine.runtime.engine import Engine
from stream_engine.web.access import HEADERS, Access
from stream_engine.web.api import router
from stream_sources import SourceError

_EXIT_SECONDS = 2


def application(engine: Engine, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages load scripts from elsewhere

    @app.middleware("http")
    async def guard(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        refusal = access.refusal(request.method, request.scope["path"], request.headers)
        response = _problem(*refusal) if refusal else await proceed(request)
        response.headers.update(HEADERS)
        return response

    for kind in (UsageError, AdapterError, SourceError):
        app.add_exception_handler(kind, lambda _, error: _problem(400, str(error)))
    app.add_exception_handler(RunError, lambda _, error: _problem(503, str(error)))

    @app.exception_handler(RequestValidationError)
    def invalid(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]  # without the input, which may hold a camera's password
        return _problem(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}.")

    # These three are coroutines, so that they never queue behind controls that wait in the pool of threads.
    @app.get("/metrics")
    async def metrics() -> Response:
        failing, webhook = (
            {target: bool(why) for target, why in list(engine.alarms.items())},
            engine.sinks.webhook,
        )
        shared = Shared(failing, engine.keeper.written_at, webhook.dropped if webhook else None)
        return Response(exposition(engine.accounts, shared), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/healthz")
    async def healthz() -> Response:
        return _verdict(health.stuck(engine))

    @app.get("/readyz")
    async def readyz() -> Response:
        return _verdict(health.unready(engine))

    app.include_router(router(engine))
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app


def _problem(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)


def _verdict(faults: list[str]) -> Response:
    return PlainTextResponse("\n".join(faults or ["ok"]) + "\n", 503 if faults else 200)


@contextmanager
def serving(engine: Engine, host: str, port: int) -> Iterator[str]:
    """Serve for the length of the block, and give the address. Port 0 takes any free one."""
    app, ipv6 = application(engine, Access(host)), ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ipv6 else socket.AF_INET)
    except OSError as error:
        raise UsageError(
            f"Cannot serve metrics on {host}:{port}: {error.strerror}. Choose another."
        ) from error
    with listener:
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
        )  # or small answers wait 40 ms for an ACK
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            lifespan="off",
            timeout_graceful_shutdown=_EXIT_SECONDS,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="web", daemon=True)
        thread.start()
        try:
            yield f"http://{f'[{host}]' if ipv6 else host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(2 * _EXIT_SECONDS)
