"""The HTTP routes."""

import asyncio
import base64
import hashlib
import hmac
import logging
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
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
from topk_train.inference.predictor import Predictor
from topk_train.server.batcher import Batcher
from topk_train.server.schema import ErrorResponse, Limits, ModelInfo, PredictResponse, explain, request_model

log = logging.getLogger(__name__)

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
REFUSALS = {
    401: "The API key is missing or wrong.",
    408: "The body came too slowly.",
    413: "The body is too large.",
    422: "The body is not a valid request for this model.",
    503: "The server is overloaded; try again.",
}


class Gauges:
    """What `/metrics` reports, in a registry of its own so that one process can hold several apps."""

    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        shared: dict[str, Any] = {"namespace": "topk", "registry": self.registry}
        self.requests = prometheus.Counter("requests", "Predict requests, by HTTP status.", ["status"], **shared)
        self.pending = prometheus.Gauge("pending_requests", "Requests being read, queued or answered.", **shared)
        self.seconds = prometheus.Histogram("request_seconds", "Time to answer.", buckets=LATENCY_BUCKETS, **shared)
        self.batch_rows = prometheus.Histogram(
            "batch_rows", "Rows encoded together.", buckets=[2**power for power in range(9)], **shared
        )


class Service:
    """The handlers, and the state that they share. All run on the event loop; only the batcher's worker computes."""

    def __init__(self, predictor: Predictor, limits: Limits, api_key: str | None) -> None:
        self.predictor, self.limits, self.api_key = predictor, limits, api_key
        self.request_model = request_model(limits)
        self.gauges = Gauges()
        self.batcher = Batcher(predictor, limits.max_inputs, self.gauges.batch_rows.observe)
        self.pending = 0
        self.gauges.pending.set_function(lambda: self.pending)

    async def predict(self, request: Request) -> Response:
        """The best labels for each input."""
        start, status = time.perf_counter(), 200
        self.pending += 1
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
            self.gauges.requests.labels(status).inc()
            if status == 200:
                self.gauges.seconds.observe(time.perf_counter() - start)

    async def describe(self, request: Request) -> ModelInfo:
        """What the model takes, and the server's limits."""
        self._authorize(request)
        model = self.predictor.model
        return ModelInfo(
            input_kind=self.predictor.input_kind,
            columns=_column_roles(model.featurizer) if self.predictor.input_kind == "columns" else None,
            labels=self.predictor.num_labels,
            k=model.k,
            loss=str(model.loss.get("name")),
            calibrated=model.is_calibrated,
            index=model.index.description,
            index_recall=model.index.recall,
            second_stage=None if model.second_stage is None else model.second_stage.description,
            limits=self.limits,
        )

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
            options = dict(self.request_model.model_validate_json(await self._read_body(request)))
            predictions = await self.batcher.predict(options.pop("inputs"), options)
        except ValidationError as error:
            raise HTTPException(422, explain(error)) from None
        except UserError as error:
            raise HTTPException(422, str(error)) from None
        body = {"predictions": [prediction.to_json() for prediction in predictions]}
        return Response(orjson.dumps(body), media_type="application/json")

    def _authorize(self, request: Request) -> None:
        if self.api_key is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.api_key.encode()):
            raise HTTPException(401, "send the API key as `Authorization: Bearer KEY`", {"WWW-Authenticate": "Bearer"})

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
            raise HTTPException(400, "the connection closed before the body's end") from None
        return body


def _column_roles(featurizer: Featurizer) -> dict[str, str]:
    """The role of each column that the model reads."""
    options = ReadOptions().for_model(featurizer)
    names = {"text": options.text_columns, "category": options.category_columns, "number": options.number_columns}
    return {name: role for role in names for name in names[role] or ()}


def _page() -> tuple[str, dict[str, str]]:
    """The page, and headers that let a browser run its own script and style and nothing else."""
    html = files("topk_train.server").joinpath("page.html").read_text("utf-8")
    policy = [
        "default-src 'none'",
        "connect-src 'self'",
        "img-src data:",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return html, {"Content-Security-Policy": "; ".join(policy)}


def create_app(predictor: Predictor, limits: Limits | None = None, api_key: str | None = None) -> FastAPI:
    """An ASGI app that serves the model, for uvicorn or for mounting in another app.

    Args:
        predictor: The model.
        limits: The most that clients may ask. By default, `Limits()`.
        api_key: If given, `/v1/…` and `/metrics` ask for it as a bearer token.
    """
    service = Service(predictor, limits or Limits(), api_key)
    html, page_headers = _page()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.batcher.close()

    async def page() -> HTMLResponse:
        return HTMLResponse(html, headers=page_headers)

    app = FastAPI(title="topk_train", version=__version__, lifespan=lifespan, redoc_url=None)
    key_requirement: dict[str, Any] = {"security": [{"bearer": []}]} if api_key else {}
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
    app.add_api_route("/healthz", service.health)
    app.add_api_route("/metrics", service.metrics, response_class=Response, openapi_extra=key_requirement)
    app.add_api_route("/", page, include_in_schema=False)
    if api_key:
        app.openapi()["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
    return app
