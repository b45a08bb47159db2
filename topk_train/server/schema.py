"""The server's limits, and the bodies of its requests and responses."""

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, create_model

from topk_train.data.reading.cells import is_missing
from topk_train.errors import UserError

IDENTITY = "The model's identity, which changes whenever its content does."


@dataclass(frozen=True)
class Limits:
    """The most that clients may ask of the server.

    Attributes:
        max_body_bytes: The size of a request's body.
        max_inputs: The rows in one request, and in one batch.
        max_k: The labels to return for a row.
        max_listed_labels: The labels in a request's `exclude`, over all its rows; and likewise in `only`.
        max_pending: The requests that are being read, queued or answered.
        timeout_seconds: The time for a request's headers to arrive, for its body, and for
            running requests to finish at shutdown.
    """

    max_body_bytes: int = 4 * 2**20
    max_inputs: int = 256
    max_k: int = 100
    max_listed_labels: int = 10_000
    max_pending: int = 256
    timeout_seconds: float = 30

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if type(value) not in ((int, float) if name == "timeout_seconds" else (int,)) or not value > 0:
                raise UserError(f"{name} must be a whole number above 0, got {value!r}")


def _refuse_missing(row: Any) -> Any:
    """A table in Python may have gaps, but a client that sends null for a whole row has most likely made a mistake."""
    if is_missing(row):
        raise ValueError("an input cannot be null or NaN")
    return row


def request_model(limits: Limits) -> type[BaseModel]:
    """The schema of a request within these limits. Every field but `inputs` is an option of `Predictor.predict`."""

    def check_total(items: list[Any]) -> list[Any]:
        if sum(len(item) if isinstance(item, list) else 1 for item in items) > limits.max_listed_labels:
            raise ValueError(f"the rows' lists may hold at most {limits.max_listed_labels} labels in all")
        return items

    labels = Annotated[
        list[str | int | list[str | int]], Field(max_length=limits.max_listed_labels), AfterValidator(check_total)
    ]
    lists = "One list for all inputs, or one for each"

    def switch(description: str) -> Any:
        return bool, Field(False, description=description)

    inputs = (
        "One for each row: a text, a record of named columns, {feature id: value}, a list of numbers, "
        "nested lists for a tensor, an image file in base64, or a history as a list of item ids, oldest first."
    )
    threshold = (
        "Drop labels with a lower probability. By default, the model's own threshold if it has one; 0 keeps all."
    )
    repeats = "For a history: whether its own items may be returned. By default, as the model was trained."
    rows = list[Annotated[Any, AfterValidator(_refuse_missing)]]
    return create_model(
        "PredictRequest",
        __config__=ConfigDict(extra="forbid", strict=True),
        inputs=(rows, Field(max_length=limits.max_inputs, description=inputs, examples=[["green tea"]])),
        k=(int | None, Field(None, ge=1, le=limits.max_k, description="By default, the model's k.", examples=[5])),
        exclude=(labels | None, Field(None, description=f"Labels never to return. {lists}.")),
        only=(labels | str | None, Field(None, description=f"Rank just these labels. {lists}, or a subset's name.")),
        ignore_unknown=switch("Pass over listed labels that the model lacks, instead of refusing them."),
        probabilities=switch("Also give each label's calibrated probability of being true."),
        threshold=(float | None, Field(None, ge=0, le=1, description=threshold)),
        variable_size=switch("Answer with up to k labels by L4's link. For models trained with L4."),
        explain=switch("Also give the reasons for each label."),
        allow_repeats=(bool | None, Field(None, description=repeats)),
    )


def explain(error: ValidationError) -> str:
    """A message about the request's first fault. It leaves out the client's data, which may be large."""
    fault = error.errors(include_url=False, include_input=False, include_context=False)[0]
    name, *inside = fault["loc"] or ["body"]
    field = ".".join(map(str, [name, *(part for part in inside if isinstance(part, int))][:2]))
    return f"{field:.80}: {fault['msg']}"


class PredictionBody(BaseModel):
    """The answer for one input."""

    labels: list[str] = Field(description="Best first.")
    names: list[str] | None = Field(None, description="The labels' names. Present if the model has label texts.")
    scores: list[float] = Field(description="Comparable within one row only.")
    probabilities: list[float] | None = Field(None, description="Present when asked for, or with a threshold.")
    reasons: list[dict[str, Any]] | None = Field(
        None, description="Present with `explain`. For each label, any of `words`, `name_match` and `similar_rows`."
    )
    blind: bool = Field(
        False, description="Present if nothing in the input was known, so the labels are the commonest."
    )


class PredictResponse(BaseModel):
    """One prediction for each input, in order."""

    predictions: list[PredictionBody]
    model: str = Field("", description=IDENTITY)


class Swap(BaseModel):
    """The identities of the model that is now served, and of the one before it."""

    model: str
    previous: str


class ErrorResponse(BaseModel):
    """Why a request was refused."""

    detail: str


class ModelInfo(BaseModel):
    """What the model takes, how it was trained, and the server's limits."""

    model: str = Field("", description=IDENTITY)
    served_since: datetime | None = None
    input_kind: str = Field(description="text, columns, sparse, dense, tensor, image or history")
    columns: dict[str, str] | None = Field(None, description="A record's columns, each text, category or number.")
    labels: int
    k: int
    loss: str
    calibrated: bool
    threshold: float | None = Field(None, description="The least probability, for a request that names none.")
    subsets: dict[str, int] = Field({}, description="The size of each named subset of labels, for `only`.")
    index: str
    index_recall: float
    second_stage: str | None = Field(None, description="Its sources of evidence, if the model has one.")
    limits: Limits
