"""Runs the app under uvicorn until it is told to stop."""

import ipaddress
import logging
import signal
import socket

import numpy as np
import uvicorn

from topk_train.errors import UserError
from topk_train.inference.predictor import Predictor
from topk_train.server.app import create_app
from topk_train.server.schema import Limits

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Port 0 takes any free port."""
    if type(port) is not int or not 0 <= port <= 65535:
        raise UserError(f"port must be a whole number from 0 to 65535, got {port!r}")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)  # type: ignore[arg-type]
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot listen on {host}, port {port} ({error}); choose another host= or port=") from error
    # Connections inherit this. Without it, a response's body waits some 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(predictor: Predictor, listener: socket.socket, limits: Limits, api_key: str | None) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the requests that are running."""
    index = predictor.model.index
    index.search(np.ones((1, index.vectors.shape[1])), index.k)  # So that no client pays for first-use costs.
    app = create_app(predictor, limits, api_key)
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, timeout_graceful_shutdown=max(1, round(limits.timeout_seconds))
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped. With its own handler in place, that ends in exit code 0.
    signal.signal(signal.SIGTERM, server.handle_exit)

    host, port = listener.getsockname()[:2]
    if api_key is None and not ipaddress.ip_address(host).is_loopback:
        log.warning("Anyone who can reach this machine can use the model; set TOPK_TRAIN_API_KEY to ask for a key.")
    log.info("Index: %s; recall@%d %.4f.", index.description, index.k, index.recall)
    log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
