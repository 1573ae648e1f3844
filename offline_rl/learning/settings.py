"""The `training` and `resources` sections of a job."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from offline_rl.distributed.engine import Engine
from offline_rl.settings_base import Settings, memory_bytes


def _checked_memory(memory: int | str) -> int | str:
    memory_bytes(memory)
    return memory


Seed = Annotated[int, Field(ge=0, lt=2**63)]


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
    """Replays many updates in one launch. It needs a GPU, and `auto` is true there."""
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
