"""The base classes of an algorithm: its settings, and an objective that turns a batch into per-row losses."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal, NamedTuple, Protocol, Self, TypeVar

from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import Networks, PolicyNetwork
from offline_rl.settings_base import Settings

Network = TypeVar("Network", bound=nn.Module)


class Loss(NamedTuple):
    """A loss per row. The learner averages it over the rows that are not padding and, if given, are in `mask`."""

    values: Tensor
    mask: Tensor | None = None


class TargetPair(NamedTuple):
    """A target network, its online network, and the rate and interval of its Polyak updates."""

    target: nn.Module
    source: nn.Module
    rate: float
    every: int


class Step(Protocol):
    """The learner's noise, batch statistics and logging for one update. Losses must get these nowhere else."""

    @property
    def update(self) -> int:
        """How many updates came before this one."""

    def normal(self, *shape: int) -> Tensor:
        """Standard normal noise, [rows, *shape]."""

    def uniform(self, *shape: int) -> Tensor:
        """Uniform noise in [-1, 1), [rows, *shape]."""

    def mean(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """The mean of per-row values over the whole batch, without a gradient."""

    def log(self, name: str, values: Tensor, mask: Tensor | None = None) -> None:
        """Reports a scalar, or the mean of per-row values, in the metrics."""


class Objective(nn.Module, ABC):
    """One module's networks and losses. The learner minimises the sum of the losses with Adam."""

    policy: PolicyNetwork
    """The network that is saved and deployed."""

    def __init__(self) -> None:
        super().__init__()
        self.learning_rates: dict[nn.Parameter, float] = {}
        self.weight_decays: dict[nn.Parameter, float] = {}
        """Decoupled from the gradient, as in AdamW."""
        self.target_pairs: list[TargetPair] = []

    def set_learning_rate(self, trained: nn.Module | nn.Parameter, rate: float) -> None:
        """Overrides the algorithm's `learning_rate` for a network or a parameter."""
        parameters = trained.parameters() if isinstance(trained, nn.Module) else [trained]
        self.learning_rates |= dict.fromkeys(parameters, rate)

    def target_of(self, network: Network, rate: float, every: int = 1) -> Network:
        """A target network: a frozen copy that gets a Polyak update with τ = `rate` once every `every` updates."""
        target = copy.deepcopy(network).requires_grad_(False)
        self.target_pairs.append(TargetPair(target, network, rate, every))
        return target

    def phase(self, update: int) -> Hashable | None:
        """The key under which an update's CUDA graph is cached. Override it if `losses` reads `step.update`.

        Updates with equal keys must run the same operations with the same Python numbers.
        """
        return None

    @abstractmethod
    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        """The losses, by the names under which they are reported."""


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """Within the block, gradients flow through the network to its inputs but not to its parameters."""
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


class Algorithm(Settings, ABC):
    """An algorithm's settings. A subclass adds its own as fields, and builds its objective."""

    purpose: ClassVar[str] = ""
    """When to choose it, in one line for users."""
    single_decisions: ClassVar[bool] = False
    """Whether it is meant for logs in which each episode is one step."""
    takes_chunks: ClassVar[bool] = False
    """Whether its losses handle `action_chunk`: several steps in `action`, and `chunk_mask`."""
    needs: ClassVar[frozenset[str]] = frozenset({"next_obs", "returns"})
    """The groups of batch keys to make: `next_obs`, `returns`, and `next_action` with `next_obs`. All need rewards."""

    learning_rate: PositiveFloat = 1e-3
    """Adam's learning rate."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """Learning-rate schedule. `cosine` decays every learning rate to zero at the last update."""
    max_gradient_norm: PositiveFloat | None = None
    """If set, gradients are clipped to this norm."""
    discount: float = Field(default=0.99, ge=0, le=1)
    """Discount factor (gamma)."""

    def for_actions(self, actions: ActionLayout) -> Self:
        """Fills in the defaults that depend on the action space, or raises if that space is unsupported."""
        return self

    @abstractmethod
    def build(self, networks: Networks) -> Objective:
        """The objective for one module."""


class RewardAlgorithm(Algorithm):
    """The settings of every built-in algorithm that learns from rewards."""

    normalize_rewards: bool = True
    """Normalises values by an offset (level) and a scale (unit) fitted to the training data. The papers do not."""
