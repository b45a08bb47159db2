"""One line of JSON for each request. It holds nothing that a client has written: no body, query, header or path."""

import logging
import sys
import time
from datetime import UTC, datetime
from http import HTTPMethod
from logging.handlers import WatchedFileHandler
from pathlib import Path

import orjson
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from topk_train.errors import UserError
from topk_train.ownership import begins_like, is_replaceable


def open_access_log(destination: str) -> logging.Handler:
    """A writer to standard output for `-`, or else to the end of a file, which it opens anew after a rotation."""
    if destination == "-":
        return logging.StreamHandler(sys.stdout)
    path = Path(destination).expanduser()
    if path.is_file() and not is_replaceable(path, begins_like(r'\{"time":"[^"]+","client":')):
        raise UserError(f"{path} is not an access log of topk_train, and is left as it is; set another access_log_file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return WatchedFileHandler(path, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write to {path}: {error.strerror}; set another access_log_file") from error


class AccessLog:
    """ASGI middleware that logs each request to `app`. A handler adds `rows` and `model` through `request.state`."""

    def __init__(self, app: ASGIApp, writer: logging.Handler, routes: set[str]) -> None:
        self.app, self.writer, self.routes = app, writer, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start, status, state = time.perf_counter(), 500, scope.setdefault("state", {})

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, note_status)
        finally:
            entry = {
                "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
                "client": scope["client"][0] if scope.get("client") else None,
                "method": scope["method"] if scope["method"] in HTTPMethod.__members__ else None,
                "route": scope["path"] if scope["path"] in self.routes else None,
                "status": status,
                "ms": round(1000 * (time.perf_counter() - start), 2),
                "rows": state.get("rows"),
                "model": state.get("model"),
            }
            self.writer.handle(logging.makeLogRecord({"msg": orjson.dumps(entry).decode()}))
