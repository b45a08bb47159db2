"""The types of settings. Each refuses a bad value with a message that says what is allowed."""

import os
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator

from topk_train.errors import UserError
from topk_train.training.presets import AUTO


def _described(allowed: str) -> WrapValidator:
    """Puts `allowed` in the place of pydantic's wording, and keeps a good value as it was written."""

    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            check(value)
        except ValidationError:
            raise ValueError(f"must be {allowed}") from None
        return value

    return WrapValidator(validate)


OR_AUTO = WrapValidator(lambda value, check: value if isinstance(value, str) and value == AUTO else check(value))
OR_NULL = WrapValidator(lambda value, check: None if value in (None, "None") else check(value))  # Sweeps write None.

Seed = Annotated[int, Field(ge=0), _described("a whole number of at least 0")]
Count = Annotated[int, Field(ge=1), _described("a whole number of at least 1")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _described("a number above 0")]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _described("a number of at least 0")]
Share = Annotated[float, Field(ge=0, lt=1), _described("a number of at least 0 and below 1")]
Switch = Annotated[bool, _described("true or false"), BeforeValidator(lambda value: _SWITCHES.get(repr(value), value))]
Location = Annotated[str, Field(min_length=1), _described("a path"), BeforeValidator(lambda value: _as_path(value))]
AutoCount = Annotated[Count, OR_AUTO]
AutoPositive = Annotated[Positive, OR_AUTO]
AutoNotNegative = Annotated[NotNegative, OR_AUTO]
AutoShare = Annotated[Share, OR_AUTO]
_SWITCHES = {"0": False, "1": True}


def _as_path(value: Any) -> Any:
    """A folder may be called 2024, which a command line gives as a number."""
    return str(value) if isinstance(value, os.PathLike) or type(value) in (int, float) else value


class Section(BaseModel):
    """Settings that are checked when they are made, and never change afterwards."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        """Check nested settings. The first bad one raises a `UserError` that names its dotted key."""
        try:
            return cls.model_validate(tree)
        except ValidationError as error:
            fault = error.errors()[0]
            key, cause = ".".join(map(str, fault["loc"])), fault.get("ctx", {}).get("error")
            if isinstance(cause, UserError):
                raise cause from None
            if fault["type"] == "extra_forbidden":
                raise UserError(f"there is no option {key}; `--help` lists the options") from None
            allowed = cause or fault["msg"].replace("Input should", "must")
            raise UserError(f"{key} {allowed}; got {fault['input']!r:.80}") from None

    @classmethod
    def fraction_keys(cls) -> Iterator[str]:
        """The dotted keys whose values need not be whole numbers."""
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                yield from (f"{name}.{key}" for key in field.annotation.fraction_keys())
            elif field.annotation in (float, Positive | None, NotNegative | None):
                yield name

    def to_tree(self) -> dict[str, Any]:
        """The settings as nested dictionaries, as in a run's `config.yaml`."""

        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: plain(item) for key, item in value.items()}
            return value.to_tree() if isinstance(value, Section) else value

        return {key: plain(value) for key, value in self}


class Component(Section):
    """A part that `_target_` may name. Any other key is an option, which is checked against the part's signature."""

    model_config = ConfigDict(extra="allow")

    import_path: str | None = Field(None, alias="_target_")

    def to_tree(self) -> dict[str, Any]:
        given = {key: value for key, value in self if key in self.model_fields_set and key != "import_path"}
        return given if self.import_path is None else {"_target_": self.import_path, **given}

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for the part."""
        return {key: value for key, value in self.to_tree().items() if key not in ("_target_", *self.own_keys())}

    def own_keys(self) -> tuple[str, ...]:
        """The keys that training reads itself, and does not pass on."""
        return ()
