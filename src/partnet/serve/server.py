"""Binding a socket and running an ASGI application on it."""

import ipaddress
import logging
import socket

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp

from partnet.errors import PartnetError

logger = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_SECONDS = 5


def create_listener(host: str, port: int) -> socket.socket:
    """Bind `host` and `port`. Port 0 selects a free port."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise PartnetError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def create_server(app: ASGIApp, listener: socket.socket, host: str = "localhost") -> uvicorn.Server:
    """Configure a server for `listener`. `host` is the name that the listener was bound with."""
    address = listener.getsockname()[0]
    if ipaddress.ip_address(address).is_loopback:
        # Prevents DNS rebinding, by which a web site could read the images through its own host name.
        app = TrustedHostMiddleware(app, [host, "localhost", f"[{address}]" if ":" in address else address])
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def run_server(app: ASGIApp, listener: socket.socket, host: str = "localhost") -> None:
    """Serve until the process is interrupted."""
    logger.info(f"Ready at {get_url(listener)} (Ctrl-C stops it).")
    create_server(app, listener, host).run([listener])
