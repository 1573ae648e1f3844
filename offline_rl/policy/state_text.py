"""A policy's state as text, for a caller that keeps it between requests."""

import base64

import torch

from offline_rl.errors import InputError
from offline_rl.policy.module_policy import PolicyState
from offline_rl.policy.tensor_files import decode_tensors, encode_tensors

_HISTORY, _QUEUE = "history/", "queue/"
_ADVICE = "Send the state as it was returned, or none at an episode's start."


def _tensors_of(state: PolicyState) -> dict[str, torch.Tensor]:
    tensors = {_HISTORY + name: torch.tensor(past) for name, past in state.history.items() if len(past)}
    tensors["steps"] = torch.tensor(state.steps)
    if state.memory is not None:
        tensors["memory"] = state.memory.clone(memory_format=torch.contiguous_format)
    return tensors | {_QUEUE + name: queue.clone() for name, queue in state.queue.items()}


def state_to_text(state: PolicyState) -> str:
    return base64.b64encode(encode_tensors(_tensors_of(state))).decode()


def state_from_text(text: str, initial: PolicyState) -> PolicyState:
    """`initial` is the policy's state at an episode's start, whose shapes the result must have."""
    try:
        content = base64.b64decode(text, validate=True)
    except ValueError:
        raise InputError(f"The state is damaged. {_ADVICE}") from None
    tensors, expected = decode_tensors(content, "The state", _ADVICE), _tensors_of(initial)
    if tensors.keys() != expected.keys() or any(
        (tensor.shape, tensor.dtype) != (expected[name].shape, expected[name].dtype) for name, tensor in tensors.items()
    ):
        raise InputError(f"The state is another policy's. {_ADVICE}")
    history = {name: tensors[_HISTORY + name].numpy() if len(past) else past for name, past in initial.history.items()}
    queue = {name: tensors[_QUEUE + name] for name in initial.queue}
    return PolicyState(int(tensors["steps"]), history, tensors.get("memory"), queue)
