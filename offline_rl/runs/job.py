"""Everything that describes a training run."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.catalogue import as_algorithm, name_of
from offline_rl.connectors.connectors import as_function, describe
from offline_rl.errors import InputError
from offline_rl.estimation.settings import EstimateSettings
from offline_rl.evaluation.callbacks import Callback, as_callback
from offline_rl.loading.offline_data import memory_bytes
from offline_rl.models.settings import ModelSettings
from offline_rl.references import Spec, reference_to
from offline_rl.restrictions import check_environment
from offline_rl.runs.holdout import Holdout, as_holdout
from offline_rl.settings import Settings
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.engine import Engine
from offline_rl.storage.paths import AnyPath

EVALUATION_SEED = 1_000_000
"""Far from the seeds with which datasets are recorded, so that policies are not tested on their training starts."""


def _as_location(given: Any) -> Any:
    if isinstance(given, Dataset):
        return given.reference
    given = getattr(given, "path", given)
    return str(given.resolve()) if isinstance(given, AnyPath) else str(given) if type(given) is int else given


def _as_holdout(given: Any) -> Holdout:
    return as_holdout(given if isinstance(given, int) else _as_location(given))


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def _checked_memory(memory: int | str) -> int | str:
    memory_bytes(memory)
    return memory


def _callback_spec(callback: Callback) -> Spec:
    try:
        return callback.spec()
    except InputError:
        # A callback made in Python may hold anything. Only a job file must be able to make it again.
        return {"type": callback.type_name()}


Location = Annotated[str, BeforeValidator(_as_location)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Pieces = Annotated[
    Any,
    AfterValidator(lambda given: None if given is None else as_function(given) or describe(given)),
    PlainSerializer(lambda pieces: reference_to(pieces) if callable(pieces) else pieces),
]


class TrainingSettings(Settings):
    updates: PositiveInt = 10_000
    """How many gradient steps to take."""
    batch_size: PositiveInt = 256
    """Steps per update and module, over all learners. With memory it is rounded up to whole sequences."""
    seed: Seed = 0
    """Decides the first weights, the order of the data and the noise."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`bfloat16` computes hidden layers in it, and keeps outputs, losses and weights in float32. `auto` is float32."""
    cuda_graphs: bool | Literal["auto"] = "auto"
    """Replays many updates in one launch. It needs one learner on a GPU, and `auto` is true there."""
    compile: bool | Literal["auto"] = "auto"
    """Compiles the update into fewer kernels, once. `auto` is true with CUDA graphs, from 100,000 updates on."""
    log_every: PositiveInt | Literal["auto"] = "auto"
    """Updates per row of `metrics.jsonl`. `auto` is 100, or in a long run a round number that gives 100 to 250 rows."""
    checkpoint_every: PositiveInt | Literal["auto"] = "auto"
    """Updates between checkpoints in `checkpoints/`. `auto` is ten times the automatic `log_every`."""
    keep_checkpoints: PositiveInt = 3
    """How many of the newest checkpoints are kept."""
    tensorboard: bool = False
    """Also writes the metrics to `tensorboard/` in the run's folder."""


class ResourceSettings(Settings):
    engine: Engine = "auto"
    """`ray` reads through Ray Data, `local` in the learner. `auto` is `local` for one in this process, under 256 MB."""
    learners: PositiveInt = 1
    """How many learners share each batch. Each takes a CPU, and with `cuda` a GPU."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`cpu`, `cuda`, or for a learner in this process `cuda:N`. `auto` takes GPUs if there are any."""
    memory: Annotated[int | str, AfterValidator(_checked_memory)] = "2GB"
    """Each learner's budget for pooled episodes, shared by the modules. Data that is larger streams through it."""
    wait: NonNegativeFloat = 0
    """Seconds to wait for a cluster to grow, or to become free, before the job is refused."""
    restarts: NonNegativeInt = 3
    """How often in a row learners are restarted, after one died, without reaching a new checkpoint."""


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
    """What picks `best/` and ranks a sweep. `auto` is `return`, else `fqe` (`gain` for a running log), else `loss`."""
    estimates: EstimateSettings = EstimateSettings()

    @model_validator(mode="after")
    def _is_allowed(self) -> Self:
        check_environment(self.env, self.env_args)
        return self


class SweepSettings(Settings):
    seeds: list[Seed] = []
    """Each is a value of `training.seed`."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """The values of each dotted key. Every combination is trained with every seed."""
    at_once: PositiveInt | None = None
    """The most trials at a time; by default as many as Ray has CPUs or GPUs for. With 1 they run from this process."""
    per_gpu: PositiveInt = 1
    """How many trials share a GPU."""
    together: bool | Literal["auto"] = "auto"
    """Trains trials that differ only in seed as one. `auto` does on local GPUs, without `at_once` and `per_gpu`."""

    @model_validator(mode="after")
    def _has_trials(self) -> Self:
        if not self.seeds and not self.grid:
            raise ValueError("give seeds, a grid or both")
        if self.seeds and "training.seed" in self.grid:
            raise ValueError("seeds and the grid both set training.seed")
        if self.at_once == 1 and self.per_gpu > 1:
            raise ValueError("with at_once 1, no trials can share a GPU")
        if any(key.partition(".")[0] == "sweep" for key in self.grid):
            raise ValueError("the grid cannot change the sweep")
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
    algorithm: Annotated[
        Algorithm,
        BeforeValidator(as_algorithm, json_schema_input_type=str | Spec),
        PlainSerializer(lambda algorithm: {"name": name_of(algorithm), **algorithm.model_dump(mode="json")}),
    ]
    """`bc`, `marwil`, `cql`, `iql`, `td3_bc`, `rebrac` or `module:Class`, alone or as `{name: ..., setting: ...}`."""
    model: ModelSettings = ModelSettings()
    connectors: Pieces = []
    """Pieces to add to the defaults, whole pipelines by name, or `module:function` of the two spaces."""
    default_connectors: DefaultConnectors = DefaultConnectors()
    look_back: NonNegativeInt = 0
    """Lets every input and target piece view at least this many earlier steps."""
    fallback: bool | Literal["auto"] = "auto"
    """Outside the log's states, act as a clone of the log. `auto` is true for a running log, except with `bc`."""
    training: TrainingSettings = TrainingSettings()
    resources: ResourceSettings = ResourceSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    callbacks: Annotated[
        list[Annotated[Any, AfterValidator(as_callback), PlainSerializer(_callback_spec)]],
        BeforeValidator(_as_list, json_schema_input_type=str | Spec | list[str | Spec]),
    ] = []
    """Each as `module:Class` or `{type: module:Class, ...}`."""
    init: Location | None = None
    """A run to start from. It applies to every module that has no `init` of its own."""
    modules: dict[Annotated[str, StringConstraints(pattern=r"^[\w.-]+$")], ModuleSettings] = {}
    """By name. Without any, agents with the same spaces share a module."""
    sweep: SweepSettings | None = None
    """Makes this many jobs: `{seeds: [0, 1, 2], grid: {algorithm.name: [bc, cql]}}`."""

    def trials(self) -> "dict[str, Job]":
        """The jobs that its `sweep` stands for, by the names of their folders. Without a sweep there are none."""
        from offline_rl.runs.trials import trials

        return {} if self.sweep is None else trials(self)
