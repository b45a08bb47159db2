"""Closes connections that send no request, or never finish its headers, or do not take their answer.

uvicorn times only the silence after an answer, and its first byte stops that clock for good.
"""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


def closing_when_idle(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn's HTTP protocol, giving a client `seconds` from connecting or from its last answer to ask again."""

    class Protocol(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self.idle_timer = self.loop.call_later(seconds, self.close_if_idle)

        def on_response_complete(self) -> None:
            self.restart_idle_timer()
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self.idle_timer.cancel()
            super().connection_lost(exc)

        def restart_idle_timer(self) -> None:
            self.idle_timer.cancel()
            self.idle_timer = self.loop.call_later(seconds, self.close_if_idle)

        def close_if_idle(self) -> None:
            is_being_answered = self.cycle is not None and not self.cycle.response_complete
            if is_being_answered and not self.transport.get_write_buffer_size():
                self.restart_idle_timer()
            else:
                self.transport.abort()  # `close` would wait for the client to read what it has been sent.

    return Protocol
