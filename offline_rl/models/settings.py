"""The `model` section of a job."""

import json
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from offline_rl.connectors.batch import Sequences
from offline_rl.errors import suggestion
from offline_rl.references import Spec, reference_to
from offline_rl.restrictions import check_code
from offline_rl.settings import Settings


class _Memory(Settings):
    size: PositiveInt = 64
    """The width of the memory."""
    sequence_length: PositiveInt = 16
    """How many consecutive steps are trained on together."""


class LSTMSettings(_Memory):
    type: Literal["lstm"] = "lstm"
    layers: PositiveInt = 1
    """How many LSTMs are stacked."""
    burn_in: NonNegativeInt = 32
    """How many steps before a sequence build up its state."""

    @property
    def sequences(self) -> Sequences:
        return Sequences(self.sequence_length, self.burn_in)


class AttentionSettings(_Memory):
    type: Literal["attention"] = "attention"
    layers: PositiveInt = 2
    """How many gated Transformer-XL layers are stacked."""
    heads: PositiveInt = 4
    """Attention heads per layer; they share `size`."""
    context: PositiveInt = 32
    """How many earlier steps each layer attends to."""

    @model_validator(mode="after")
    def _heads_share_size(self) -> Self:
        if self.size % self.heads:
            raise ValueError(f"size ({self.size}) must be a multiple of heads ({self.heads})")
        return self

    @property
    def sequences(self) -> Sequences:
        return Sequences(self.sequence_length, self.layers * self.context)


_MEMORIES: dict[str, type[LSTMSettings | AttentionSettings]] = {"lstm": LSTMSettings, "attention": AttentionSettings}


class ModelSettings(Settings):
    hidden: list[PositiveInt] = Field(default=[256, 256], min_length=1)
    """The widths of the fully connected layers."""
    memory: LSTMSettings | AttentionSettings | None = None
    """`lstm` or `attention`, alone or as `{type: ..., setting: ...}`."""
    encoder: Spec | None = None
    """Your own torch module, as `{type: module:Class, ...}`, in place of the default encoder."""
    one_hot_up_to: PositiveInt | None = 128
    """The default encoder embeds an observed category that has more values than this. `null` keeps all one-hot."""

    @property
    def one_hot_limit(self) -> int | None:
        """A user's encoder gets every category as the pieces have always left it."""
        return self.one_hot_up_to if self.encoder is None else None

    @model_validator(mode="after")
    def _embeds_only_by_default(self) -> Self:
        if self.encoder is not None and self.one_hot_up_to not in (
            None,
            type(self).model_fields["one_hot_up_to"].default,
        ):
            raise ValueError("one_hot_up_to is for the default encoder. Leave it out")
        return self

    @field_validator(
        "memory",
        mode="before",
        json_schema_input_type=Literal["lstm", "attention", "none"] | LSTMSettings | AttentionSettings | None,
    )
    @classmethod
    def _choose_memory(cls, value: Any) -> Any:
        value = {"type": value} if isinstance(value, str) else value
        if value is None or isinstance(value, _Memory) or value == {"type": "none"}:
            return value if isinstance(value, _Memory) else None
        kind = str(value.get("type")) if isinstance(value, dict) else str(value)
        if kind not in _MEMORIES:
            raise ValueError(f"unknown type of memory {kind!r}. {suggestion(kind, [*_MEMORIES, 'none'])}")
        return _MEMORIES[kind].model_validate(value)

    @field_validator("encoder", mode="before", json_schema_input_type=str | Spec | None)
    @classmethod
    def _name_encoder(cls, value: Any) -> Any:
        if value is None:
            return None
        spec = dict(value) if isinstance(value, dict) else {"type": value}
        if isinstance(spec.get("type"), type):
            spec["type"] = reference_to(spec["type"])
        if ":" not in str(spec.get("type")) or not isinstance(spec["type"], str):
            raise ValueError(f"expected a class, module:Class or {{type: module:Class, ...}}, got {value!r}")
        check_code(spec["type"])
        try:
            json.dumps(spec)
        except TypeError as error:
            raise ValueError(f"its arguments must be JSON values, to be saved: {error}") from None
        return spec
