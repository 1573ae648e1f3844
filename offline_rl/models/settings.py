"""The `model` section of a job."""

import json
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from offline_rl.allow_lists import check_code
from offline_rl.code_references import Spec, reference_to
from offline_rl.connectors.batch import Sequences
from offline_rl.errors import suggestion
from offline_rl.settings_base import Settings


class _Memory(Settings):
    size: PositiveInt = 64
    """Hidden size of the memory."""
    sequence_length: PositiveInt = 16
    """Consecutive steps in each training sequence, not counting the burn-in."""


class LSTMSettings(_Memory):
    type: Literal["lstm"] = "lstm"
    layers: PositiveInt = 1
    """Number of stacked LSTM layers."""
    burn_in: NonNegativeInt = 32
    """Steps before each training sequence that only warm up the hidden state."""

    @property
    def sequences(self) -> Sequences:
        return Sequences(self.sequence_length, self.burn_in)


class AttentionSettings(_Memory):
    type: Literal["attention"] = "attention"
    layers: PositiveInt = 2
    """Number of gated Transformer-XL layers."""
    heads: PositiveInt = 4
    """Attention heads per layer. Must divide `size`."""
    context: PositiveInt = 32
    """Number of earlier steps that each layer attends to."""

    @model_validator(mode="after")
    def _check_heads_divide_size(self) -> Self:
        if self.size % self.heads:
            raise ValueError(f"size ({self.size}) must be a multiple of heads ({self.heads})")
        return self

    @property
    def sequences(self) -> Sequences:
        return Sequences(self.sequence_length, self.layers * self.context)


_MEMORIES: dict[str, type[LSTMSettings | AttentionSettings]] = {"lstm": LSTMSettings, "attention": AttentionSettings}


class ModelSettings(Settings):
    hidden: list[PositiveInt] = Field(default=[256, 256], min_length=1)
    """Sizes of the MLP's hidden layers."""
    memory: LSTMSettings | AttentionSettings | None = None
    """`lstm` or `attention`, alone or as `{type: ..., setting: ...}`."""
    encoder: Spec | None = None
    """Your own torch module, as `{type: module:Class, ...}`, in place of the default encoder."""
    one_hot_up_to: PositiveInt | None = 128
    """The default encoder embeds an observed category that has more values than this. `null` keeps all one-hot."""

    @property
    def one_hot_limit(self) -> int | None:
        """`one_hot_up_to`, or None with a user's encoder, which gets every category one-hot."""
        return self.one_hot_up_to if self.encoder is None else None

    @model_validator(mode="after")
    def _check_one_hot_up_to(self) -> Self:
        default = type(self).model_fields["one_hot_up_to"].default
        if self.encoder is not None and self.one_hot_up_to not in (None, default):
            raise ValueError("one_hot_up_to is for the default encoder. Leave it out")
        return self

    @field_validator(
        "memory",
        mode="before",
        json_schema_input_type=Literal["lstm", "attention", "none"] | LSTMSettings | AttentionSettings | None,
    )
    @classmethod
    def _parse_memory(cls, value: Any) -> Any:
        if isinstance(value, _Memory):
            return value
        if isinstance(value, str):
            value = {"type": value}
        if value is None or value == {"type": "none"}:
            return None
        kind = str(value.get("type")) if isinstance(value, dict) else str(value)
        if kind not in _MEMORIES:
            raise ValueError(f"unknown type of memory {kind!r}. {suggestion(kind, [*_MEMORIES, 'none'])}")
        return _MEMORIES[kind].model_validate(value)

    @field_validator("encoder", mode="before", json_schema_input_type=str | Spec | None)
    @classmethod
    def _parse_encoder(cls, value: Any) -> Any:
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
