"""The `action_chunk` section of a job."""

from typing import Self

from pydantic import PositiveInt, model_validator

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.episodes.spaces import describe
from offline_rl.errors import InputError
from offline_rl.settings_base import Settings


class ActionChunk(Settings):
    """A job's `action_chunk`: the policy predicts several actions at once, and plays them in turn."""

    length: PositiveInt
    """How many consecutive actions the policy predicts at once."""
    execute: PositiveInt | None = None
    """How many of them it plays before it predicts again. By default all."""

    @property
    def executed(self) -> int:
        return self.execute or self.length

    @model_validator(mode="after")
    def _check_execute(self) -> Self:
        if self.executed > self.length:
            raise ValueError(f"execute ({self.execute}) cannot be more than length ({self.length})")
        return self

    def check_actions(self, actions: ActionLayout) -> None:
        if self.length > 1 and actions.choices:
            raise InputError(
                f"action_chunk is for continuous actions, but these are {describe(actions.space)}. Leave it out."
            )

    def check_episodes(self, longest: int) -> None:
        if self.length > longest:
            raise InputError(
                f"action_chunk.length is {self.length}, but no training episode has more steps than {longest}. "
                "Lower it."
            )


SINGLE_ACTION = ActionChunk(length=1)
