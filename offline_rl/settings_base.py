"""The base class of all settings: validated, frozen, and with readable error messages."""

from collections.abc import Mapping
from typing import Any

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from offline_rl.errors import InputError, NotAllowed, suggestion


class Settings(BaseModel):
    """Each field declares a setting once, with its default and, in the docstring below it, its meaning."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            forbidden = any(isinstance(problem.get("ctx", {}).get("error"), NotAllowed) for problem in error.errors())
            raise (NotAllowed if forbidden else InputError)(explain(error)) from None

    # Without this mark pydantic would call __init__ for nested settings too, and errors would lose their key.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}. {suggestion(str(key), cls.model_fields)}")
        return values

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        validated = validate(value)
        if isinstance(value, bool) and not isinstance(validated, bool):
            raise ValueError(f"expected a number, got {value}")
        return validated


def explain(error: ValidationError) -> str:
    """One line per problem, each starting with the dotted key that has it."""
    lines = []
    for problem in error.errors(include_url=False):
        key = ".".join(str(part) for part in problem["loc"])
        lines.append(f"{key}: {problem_text(problem)}" if key else problem_text(problem))
    return "\n".join(lines)


def problem_text(problem: Mapping[str, Any]) -> str:
    """One of pydantic's problems in plain words."""
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"].startswith("missing"):
        return "this key is required"
    if problem["type"] == "model_type":
        return f"expected keys with values, got {problem['input']!r}"
    if problem["type"] == "string_pattern_mismatch":
        return f"{problem['input']!r} is not of the form that is expected here"
    return f"{problem['msg']}, got {problem['input']!r}"


def memory_bytes(memory: int | str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(memory))
    except ValidationError:
        raise InputError(f"{memory!r} is not an amount of memory. Write it like 500MB or 2GB.") from None
