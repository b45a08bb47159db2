"""The app under uvicorn, as one process runs it."""

from collections.abc import Callable
from dataclasses import dataclass

import uvicorn
from starlette.types import ASGIApp

from topk_train.inference.predictor import Predictor
from topk_train.server.access_log import AccessLog, open_access_log
from topk_train.server.app import Service, create_app
from topk_train.server.idle_timeout import closing_when_idle
from topk_train.server.schema import Limits, Swap


@dataclass(frozen=True)
class Settings:
    """What a server is told, apart from its model and its address.

    Attributes:
        limits, api_key, admin_key: As for `create_app`.
        access_log_file: Where to log the requests: a path, `-` for standard output, or None for nowhere.
    """

    limits: Limits
    api_key: str | None = None
    admin_key: str | None = None
    access_log_file: str | None = None


class HttpServer(uvicorn.Server):
    """Serves `predictor`, once `run` is given a socket. `swap` is as for `create_app`."""

    def __init__(self, predictor: Predictor, settings: Settings, swap: Callable[[], Swap] | None = None) -> None:
        routes = create_app(predictor, settings.limits, settings.api_key, admin_key=settings.admin_key, swap=swap)
        self.service: Service = routes.state.service
        app: ASGIApp = routes
        if settings.access_log_file is not None:
            paths = {getattr(route, "path", "") for route in routes.routes}
            app = AccessLog(routes, open_access_log(settings.access_log_file), paths)
        seconds = settings.limits.timeout_seconds
        config = uvicorn.Config(
            app,
            http=closing_when_idle(seconds),
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,  # They would let a client write into the log.
            timeout_graceful_shutdown=max(1, round(seconds)),
        )
        super().__init__(config)
