"""Listens, serves until told to stop, and then lets the requests under way finish."""

import gc
import logging
import signal
import socket

import uvicorn
import uvloop

from api.access import Access
from api.application import create_app
from api.connection import Connection
from app import logs, system
from app.services.assembly import open_services
from app.services.errors import StartError
from app.settings import Settings

_KEEP_ALIVE_SECONDS = 620
"""Longer than load balancers keep an idle connection, so that they are the ones to close it."""
_ALLOCATIONS_PER_COLLECTION = 20_000

logger = logging.getLogger("graphkiln")


def serve(settings: Settings) -> None:
    logs.configure(settings.log_format)
    system.allow_many_open_files()
    uvloop.run(_serve(settings, Access(settings)))


async def _serve(settings: Settings, access: Access) -> None:
    async with open_services(settings) as services:
        config = uvicorn.Config(
            create_app(settings, access, services),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.drain_seconds,
        )
        with _listen(settings) as listener:
            server = uvicorn.Server(config)
            # uvicorn raises its stop signal again once it has drained, which by default would end
            # the process before the services have closed.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            gc.freeze()
            gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
            gc.enable()
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            port = listener.getsockname()[1]
            address = f"http://{host}:{port}{settings.path_prefix}"
            logger.info("Serving on %s with data in %s", address, settings.data_dir)
            await server.serve([listener])


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise StartError(
            f"Cannot listen on {settings.host} port {settings.port}: {error.strerror}. "
            "Give another --port or --host."
        ) from None
