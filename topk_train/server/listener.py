"""Listens on a port, and serves until it is told to stop."""

import ipaddress
import logging
import signal
import socket
import sys
import threading

from topk_train.errors import UserError
from topk_train.inference.predictor import Predictor
from topk_train.server.http_server import HttpServer, Settings
from topk_train.server.memory import use_one_heap
from topk_train.server.model_source import ModelSource, warm_up
from topk_train.server.schema import Limits
from topk_train.server.swapping import LocalHolder, Swapper
from topk_train.server.workers import Workers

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


def _announce(listener: socket.socket, settings: Settings, identity: str) -> None:
    host, port = listener.getsockname()[:2]
    if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
        log.warning("Anyone who can reach this machine can use the model; set TOPK_TRAIN_API_KEY to ask for a key.")
    log.info("Model: %s.", identity)
    log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)


def _run(server: HttpServer, listener: socket.socket, settings: Settings) -> None:
    # uvicorn raises the signal again once it has stopped. With its own handler in place, that ends in exit code 0.
    signal.signal(signal.SIGTERM, server.handle_exit)
    _announce(listener, settings, server.service.served.identity)
    server.run([listener])


def serve(predictor: Predictor, listener: socket.socket, limits: Limits, api_key: str | None) -> None:
    """Serve one model until SIGTERM or SIGINT, and then finish the requests that are running."""
    warm_up(predictor)
    settings = Settings(limits, api_key)
    _run(HttpServer(predictor, settings), listener, settings)


def _exit(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one must not cut the workers' last requests short.
    sys.exit(0)


def serve_folder(source: ModelSource, host: str, port: int, settings: Settings, workers: int = 1) -> None:
    """As `serve`, in so many processes. SIGHUP and `/v1/reload` swap in the model that is then in the folder."""
    use_one_heap()
    swapper = Swapper(source)
    signal.signal(signal.SIGTERM, _exit)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: swapper.request())
    with swapper:
        if workers == 1:
            # No name here holds the first model, so that a swap frees it.
            server = HttpServer(
                source.open(swapper.snapshot, verify=False), settings, lambda: swapper.request().result()
            )
            threading.Thread(target=swapper.run, args=(LocalHolder(server.service, source),), daemon=True).start()
            with listen(host, port) as listener:
                _run(server, listener, settings)
        else:
            with listen(host, port) as listener, (team := Workers(workers, swapper, listener, settings)).running():
                _announce(listener, settings, team.identity)
                swapper.run(team)
