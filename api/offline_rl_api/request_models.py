"""Request bodies. A training job has no model here, since its schema is the job file's."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, PositiveInt

import offline_rl as orl
from offline_rl import hosting

NAME = hosting.dataset_name_pattern()
REFERENCE = rf"{NAME}(@[0-9]{{1,9}})?"
_MAX_DEPTH = 32

Trial = Annotated[str | None, Field(description="Which of a sweep's trials.")]


def _valid_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise ValueError(
            "use up to 100 letters, digits, dots, dashes and underscores, starting with a letter or a digit"
        )
    return name


Name = Annotated[str, AfterValidator(_valid_name), Field(json_schema_extra={"pattern": f"^{NAME}$"})]


class Registration(hosting.ImportOptions):
    name: Name
    """An existing one gets a new version."""
    source: str = Field(min_length=1, max_length=2000, pattern=r"^[^\x00]*$")
    """An upload's `source`, or a path, glob or URI under a root that the server allows."""
    append: bool = False
    """Adds new files to the newest version, with its options."""
    engine: Literal["auto", "local", "ray"] = "auto"
    """Whether it is written in one process, or through Ray Data."""


class _PolicyRequest(BaseModel, extra="forbid", allow_inf_nan=False):
    """Selects one of a run's policies. In subclasses, settings that are left out come from the run's job."""

    trial: Trial = None
    best: bool = False


class Rollouts(_PolicyRequest):
    env: str | None = None
    env_args: dict[str, Any] = {}
    episodes: PositiveInt | None = None
    seed: NonNegativeInt | None = None
    max_steps: PositiveInt | None = None
    runners: NonNegativeInt | None = None
    callbacks: list[str | dict[str, Any]] = []
    animate: bool = False


class Estimation(_PolicyRequest):
    dataset: str | None = None
    discount: float | None = Field(default=None, ge=0, le=1)
    behaviour: Literal["logged", "fitted"] | None = None
    fqe_updates: PositiveInt | None = None
    max_seconds: float | None = Field(default=None, gt=0)


class ComparisonRequest(BaseModel, extra="forbid"):
    trial: Trial = None
    against: str = Field(description="A promoted policy, as NAME or NAME@VERSION.")
    dataset: str


class Promotion(BaseModel, extra="forbid"):
    trial: Trial = None
    name: Name
    force: bool = Field(default=False, description="Also if it is worse, breaks a limit or is unfinished.")


class Pruning(BaseModel, extra="forbid"):
    keep: int = Field(default=1, ge=1, lt=2**31, description="How many of the newest versions stay.")
    force: bool = Field(default=False, description="Also deletes versions that runs or promoted policies need.")
    dry_run: bool = False


def check_storable_json(value: Any, depth: int = 0) -> None:
    """Refuses what Python's JSON parser accepts, but could be neither stored in the database nor sent back."""
    if depth > _MAX_DEPTH:
        raise orl.InputError(f"The body is nested more than {_MAX_DEPTH} deep.")
    if isinstance(value, dict | list):
        children = [*value, *value.values()] if isinstance(value, dict) else value
        for child in children:
            check_storable_json(child, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise orl.InputError(f"The body holds {value}, which is not a JSON number.")
    elif isinstance(value, str) and any(character == "\0" or "\ud800" <= character <= "\udfff" for character in value):
        raise orl.InputError(f"The text {value!a} holds a NUL, or half a character.")
