"""Everything that describes a training run."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from offline_rl.algorithms.auto import Auto
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.catalogue import as_algorithm, name_of
from offline_rl.allow_lists import check_environment
from offline_rl.code_references import Spec, reference_to
from offline_rl.config.trials import SweepSettings, expand_trials
from offline_rl.connectors.action_chunk import ActionChunk
from offline_rl.connectors.module_pipelines import as_function, describe
from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy.holdout import Holdout, as_holdout
from offline_rl.evaluation.off_policy.settings import EstimateSettings
from offline_rl.evaluation.rollouts.callbacks import Callback, as_callback
from offline_rl.fs.paths import AnyPath
from offline_rl.learning.settings import ResourceSettings, Seed, TrainingSettings
from offline_rl.models.settings import ModelSettings
from offline_rl.settings_base import Settings
from offline_rl.storage.dataset import Dataset

EVALUATION_SEED = 1_000_000
"""Far from the seeds with which datasets are recorded, so that policies are not tested on their training starts."""


def _as_location(value: Any) -> Any:
    if isinstance(value, Dataset):
        return value.reference
    value = getattr(value, "path", value)
    if isinstance(value, AnyPath):
        return str(value.resolve())
    # YAML reads a name such as 2024 as a number.
    return str(value) if type(value) is int else value


def _as_holdout(value: Any) -> Holdout:
    return as_holdout(value if isinstance(value, int) else _as_location(value))


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_pieces(value: Any) -> Any:
    if value is None:
        return None
    return as_function(value) or describe(value)


def _callback_spec(callback: Callback) -> Spec:
    try:
        return callback.spec()
    except InputError:
        # A callback made in Python may hold anything. Only a job file must be able to make it again.
        return {"type": callback.type_name()}


Location = Annotated[str, BeforeValidator(_as_location)]
Pieces = Annotated[
    Any,
    AfterValidator(_as_pieces),
    PlainSerializer(lambda pieces: reference_to(pieces) if callable(pieces) else pieces),
]


class EvaluationSettings(Settings):
    env: str | None = None
    """Where to try the policy. By default the dataset's environment, if it has one and that is installed."""
    env_args: dict[str, Any] = {}
    """Arguments for making it, over those stored with the dataset."""
    episodes: NonNegativeInt = 20
    """Episodes per evaluation. 0 turns rollouts off."""
    every: NonNegativeInt | Literal["auto"] = "auto"
    """Updates between evaluations; `auto` is as for checkpoints. There is always one at the end; 0 leaves only that."""
    seed: Seed = EVALUATION_SEED
    """Episode i of every evaluation starts from `seed + i`."""
    envs: PositiveInt = 10
    """How many copies of the environment run side by side."""
    max_steps: PositiveInt | None = None
    """Where an episode is cut off, if the environment's own limit has not ended it. By default that, or else 10,000."""
    runners: NonNegativeInt = 0
    """How many Ray actors play the episodes, `envs` at a time, while training goes on. With 0, training waits."""
    animate: bool = False
    """Puts the final policy's first episode in the report, as a GIF."""
    holdout: Annotated[Holdout, BeforeValidator(_as_holdout)] = None
    """Logged episodes to judge the policy by: a fraction of the dataset, `{last: 28d}` of it, or another dataset."""
    rank_by: Literal["auto", "return", "gain", "fqe", "dr", "wis", "pdis", "is", "loss"] = "auto"
    """What picks `best/`, and if set ranks a sweep. `auto` is `return`, else `fqe` (or `gain`), else `loss`."""
    estimates: EstimateSettings = EstimateSettings()

    @model_validator(mode="after")
    def _is_allowed(self) -> Self:
        check_environment(self.env, self.env_args)
        return self


class DefaultConnectors(Settings):
    env_to_module: bool = True
    """Whether this pipeline gets its default pieces."""
    learner: bool = True
    """Whether this pipeline gets its default pieces."""
    module_to_env: bool = True
    """Whether this pipeline gets its default pieces."""


class ModuleSettings(Settings):
    agents: Annotated[list[str], Field(min_length=1), BeforeValidator(_as_list, json_schema_input_type=str | list[str])]
    """Names or globs. An agent goes to the first module that matches it."""
    model: ModelSettings | None = None
    """In place of the job's."""
    connectors: Pieces = None
    """In place of the job's."""
    init: Location | None = None
    """A run whose module for these agents is the starting point, with its model and its input and action pieces."""
    frozen: bool = False
    """Whether the module only acts, and is not trained."""


class Job(Settings):
    """What to train, on what, and how to judge it, under the keys of a job file."""

    dataset: Location
    """`NAME`, `NAME@3` or the path or URI of a version's folder."""
    fingerprint: str | None = None
    """If set, a dataset with any other content is refused."""
    mix: dict[Location, PositiveFloat] = {}
    """More datasets to draw batches from, each with its weight. `dataset` has the weight 1, and alone is judged by."""
    algorithm: Annotated[
        Algorithm,
        BeforeValidator(as_algorithm, json_schema_input_type=str | Spec),
        PlainSerializer(lambda algorithm: {"name": name_of(algorithm), **algorithm.model_dump(mode="json")}),
    ] = Auto()
    """A built-in algorithm, such as `iql`, or `module:Class`; alone or as `{name: ..., setting: ...}`."""
    model: ModelSettings = ModelSettings()
    connectors: Pieces = []
    """Pieces to add to the defaults, whole pipelines by name, or `module:function` of the two spaces."""
    default_connectors: DefaultConnectors = DefaultConnectors()
    look_back: NonNegativeInt = 0
    """Lets every input and target piece view at least this many earlier steps."""
    action_chunk: ActionChunk | None = None
    """Predicts several actions at once, as `{length: 8, execute: 4}`. For `bc`, `flow_bc`, `fql` and `auto`."""
    fallback: bool | Literal["auto"] = "auto"
    """Outside the log's states, act as a clone of the log. `auto` is true for a running log, except for a clone."""
    limits: dict[str, FiniteFloat | Literal["log"]] = {}
    """For an outcome column, the most that the policy may cause: a number, or `log` for no more than the log does."""
    training: TrainingSettings = TrainingSettings()
    resources: ResourceSettings = ResourceSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    callbacks: Annotated[
        list[Annotated[Any, AfterValidator(as_callback), PlainSerializer(_callback_spec)]],
        BeforeValidator(_as_list, json_schema_input_type=str | Spec | list[str | Spec]),
    ] = []
    """Each as `module:Class` or `{type: module:Class, ...}`."""
    init: Location | None = None
    """A run or a promoted policy to start from, by folder or name. It applies to modules without their own."""
    modules: dict[Annotated[str, StringConstraints(pattern=r"^[\w.-]+$")], ModuleSettings] = {}
    """By name. Without any, agents with the same spaces share a module."""
    sweep: SweepSettings | None = None
    """Makes this many jobs: `{seeds: [0, 1, 2], grid: {algorithm.name: [bc, cql]}}`."""

    def trials(self) -> "dict[str, Job]":
        """The jobs that its `sweep` stands for, by the names of their folders. Without a sweep there are none."""
        return {} if self.sweep is None else expand_trials(self, self.sweep)
