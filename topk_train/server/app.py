"""The HTTP routes."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import orjson
import prometheus_client as prometheus
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from topk_train import __version__
from topk_train.data.featurizers.base import Featurizer
from topk_train.data.reading.options import ReadOptions
from topk_train.errors import UserError
from topk_train.inference.predictor import Prediction, Predictor
from topk_train.server.batcher import Batcher
from topk_train.server.gauges import Gauges
from topk_train.server.page import load_page
from topk_train.server.schema import ErrorResponse, Limits, ModelInfo, PredictResponse, Swap, explain, request_model

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # As nginx logs it. No client ever sees it.
REFUSALS = {
    401: "The API key is missing or wrong.",
    408: "The body came too slowly.",
    413: "The body is too large.",
    422: "The body is not a valid request for this model.",
    503: "The server is overloaded; try again.",
}
RELOAD_REFUSALS = {
    401: "The admin key is missing or wrong.",
    403: "The server has no admin key.",
    409: "The new model cannot be served, so the old one stays.",
    422: "The request has options.",
}


@dataclass(frozen=True)
class ServedModel:
    """A model with its own queue. A request keeps hold of one, so a swap never changes the model under it."""

    predictor: Predictor
    batcher: Batcher
    identity: str
    since: datetime


def _check_key(request: Request, key: str, name: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
        raise HTTPException(401, f"send the {name} as `Authorization: Bearer KEY`", {"WWW-Authenticate": "Bearer"})


class Service:
    """The handlers, and the state that they share. All run on the event loop; only the batcher's worker computes.

    The arguments are those of `create_app`.
    """

    def __init__(
        self,
        predictor: Predictor,
        limits: Limits,
        api_key: str | None,
        admin_key: str | None = None,
        swap: Callable[[], Swap] | None = None,
    ) -> None:
        self.limits, self.api_key, self.admin_key, self.swap = limits, api_key, admin_key, swap
        self.request_model = request_model(limits)
        self.gauges = Gauges()
        self.pending = 0
        self.use(predictor)

    def use(self, predictor: Predictor) -> None:
        """Answer new requests with `predictor`. Any thread may call this.

        The old model answers those that it has queued, and is then freed, which also ends its batcher's thread.
        """
        batcher = Batcher(predictor, self.limits.max_inputs, self.gauges.batch_rows.observe)
        self.served = ServedModel(predictor, batcher, predictor.model.identity, datetime.now(UTC))

    @property
    def predictor(self) -> Predictor:
        """The model that answers new requests."""
        return self.served.predictor

    async def predict(self, request: Request) -> Response:
        """The best labels for each input."""
        start, status = time.perf_counter(), 200
        self.pending += 1
        self.gauges.pending.inc()
        try:
            return await self._predict(request)
        except HTTPException as refusal:
            status = refusal.status_code
            raise
        except Exception:
            status = 500
            log.exception("A request failed")
            raise HTTPException(status, "the server failed; its log has the cause") from None
        finally:
            self.pending -= 1
            self.gauges.pending.dec()
            self.gauges.requests.labels(status).inc()
            if status == 200:
                self.gauges.seconds.observe(time.perf_counter() - start)

    async def describe(self, request: Request) -> ModelInfo:
        """What the model takes, and the server's limits."""
        self._authorize(request)
        served = self.served
        predictor, model = served.predictor, served.predictor.model
        return ModelInfo(
            model=served.identity,
            served_since=served.since,
            input_kind=predictor.input_kind,
            columns=column_roles(model.featurizer) if predictor.input_kind == "columns" else None,
            labels=predictor.num_labels,
            k=model.k,
            loss=str(model.loss.get("name")),
            calibrated=model.is_calibrated,
            threshold=model.threshold,
            subsets={name: len(labels) for name, labels in model.subsets.items()},
            index=model.index.description,
            index_recall=model.index.recall,
            second_stage=None if model.second_stage is None else model.second_stage.description,
            limits=self.limits,
        )

    async def reload(self, request: Request) -> Swap:
        """Swap in the model that is now in the server's `model_dir`. Needs the admin key, and takes no body."""
        if self.admin_key is None or self.swap is None:
            raise HTTPException(403, "this route is off; start `serve` with TOPK_TRAIN_ADMIN_KEY or admin_key_file")
        _check_key(request, self.admin_key, "admin key")
        if request.query_params or (await self._read_body(request)).strip() not in (b"", b"{}"):
            raise HTTPException(422, "this route takes no options; it loads what is in the server's model_dir")
        try:
            swap = await asyncio.to_thread(self.swap)
        except UserError as error:
            raise HTTPException(409, str(error)) from None
        request.state.model = swap.model
        return swap

    async def health(self) -> dict[str, str]:
        """Answers once the model is loaded. Needs no key."""
        return {"status": "ok"}

    async def metrics(self, request: Request) -> Response:
        """Counters and histograms in Prometheus's text format."""
        self._authorize(request)
        return Response(prometheus.generate_latest(self.gauges.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    async def _predict(self, request: Request) -> Response:
        self._authorize(request)
        if self.pending > self.limits.max_pending:
            raise HTTPException(503, "the server is overloaded; try again", {"Retry-After": "1"})
        try:
            fields = self.request_model.model_validate_json(await self._read_body(request))
            options = {name: getattr(fields, name) for name in fields.model_fields_set}
            served, inputs = self.served, options.pop("inputs")
            request.state.rows, request.state.model = len(inputs), served.identity
            predictions = await _unless_client_leaves(request, served.batcher.predict(inputs, options))
        except ValidationError as error:
            raise HTTPException(422, explain(error)) from None
        except UserError as error:
            raise HTTPException(422, str(error)) from None
        body = {"predictions": [prediction.to_json() for prediction in predictions], "model": served.identity}
        return Response(orjson.dumps(body), media_type="application/json")

    def _authorize(self, request: Request) -> None:
        if self.api_key is not None:
            _check_key(request, self.api_key, "API key")

    async def _read_body(self, request: Request) -> bytearray:
        body, limit = bytearray(), self.limits.max_body_bytes
        try:
            async with asyncio.timeout(self.limits.timeout_seconds):
                async for piece in request.stream():  # Counted as it comes: a chunked body declares no length.
                    body += piece
                    if len(body) > limit:
                        raise HTTPException(413, f"the body is over {limit} bytes; send fewer inputs at a time")
        except TimeoutError:
            raise HTTPException(408, "the body did not arrive in time", {"Connection": "close"}) from None
        except ClientDisconnect:
            raise HTTPException(CLIENT_LEFT, "the connection closed before the body's end") from None
        return body


async def _unless_client_leaves(request: Request, answer: Awaitable[list[Prediction]]) -> list[Prediction]:
    """Wait for `answer`, but cancel it if the connection closes, so that nobody queues behind unwanted work."""
    # After the body, the only message that can still arrive is that of a disconnection.
    answering, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise HTTPException(CLIENT_LEFT, "the connection closed before the answer")
        return answering.result()
    finally:
        answering.cancel()
        leaving.cancel()


def column_roles(featurizer: Featurizer) -> dict[str, str]:
    """The role of each column that the model reads."""
    options = ReadOptions().for_model(featurizer)
    names = {"text": options.text_columns, "category": options.category_columns, "number": options.number_columns}
    return {name: role for role in names for name in names[role] or ()}


def create_app(
    predictor: Predictor,
    limits: Limits | None = None,
    api_key: str | None = None,
    *,
    admin_key: str | None = None,
    swap: Callable[[], Swap] | None = None,
) -> FastAPI:
    """An ASGI app that serves the model, for uvicorn or for mounting in another app.

    Args:
        predictor: The model. `app.state.service.use(other)` replaces it, with no failed request.
        limits: The most that clients may ask. By default, `Limits()`.
        api_key: If given, `/v1/predict`, `/v1/model` and `/metrics` ask for it as a bearer token.
        admin_key: The bearer token of `/v1/reload`, which is off without one.
        swap: What `/v1/reload` calls, in a thread. It raises `UserError` if the old model stays.
    """
    service = Service(predictor, limits or Limits(), api_key, admin_key, swap)
    html, page_headers = load_page()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.served.batcher.close()

    async def page() -> HTMLResponse:
        return HTMLResponse(html, headers=page_headers)

    app = FastAPI(title="topk_train", version=__version__, lifespan=lifespan, redoc_url=None)
    app.state.service = service
    bearer: dict[str, Any] = {"security": [{"bearer": []}]}
    key_requirement = bearer if api_key else {}
    # The handler reads the body itself, to limit its size, so FastAPI has to be told the schema.
    body = {"required": True, "content": {"application/json": {"schema": service.request_model.model_json_schema()}}}
    app.add_api_route(
        "/v1/predict",
        service.predict,
        methods=["POST"],
        response_model=PredictResponse,
        responses={status: {"model": ErrorResponse, "description": text} for status, text in REFUSALS.items()},
        openapi_extra={"requestBody": body, **key_requirement},
    )
    app.add_api_route("/v1/model", service.describe, openapi_extra=key_requirement)
    app.add_api_route(
        "/v1/reload",
        service.reload,
        methods=["POST"],
        responses={status: {"model": ErrorResponse, "description": text} for status, text in RELOAD_REFUSALS.items()},
        openapi_extra=bearer,
    )
    app.add_api_route("/healthz", service.health)
    app.add_api_route("/metrics", service.metrics, response_class=Response, openapi_extra=key_requirement)
    app.add_api_route("/", page, include_in_schema=False)
    app.openapi()["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
    return app
