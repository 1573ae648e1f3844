"""Adam, calling torch's fused kernel directly.

`torch.optim.Adam` calls the same kernel, but imports the compiler, and its Python overhead exceeds the kernel's time.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from offline_rl.private_apis import torch_private

_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")
BETAS = (0.9, 0.999)
EPSILON = 1e-8
NEGLIGIBLE = 1e-25
"""Moments below this are flushed to zero."""
_KERNEL_OPTIONS = dict(beta1=BETAS[0], beta2=BETAS[1], eps=EPSILON, weight_decay=0.0, amsgrad=False, maximize=False)  # noqa: C408
FLUSH_EVERY = 100
"""In this many steps a moment decays by a factor of 3e-5 at most, so one above NEGLIGIBLE cannot become subnormal."""


class Adam:
    def __init__(self, parameters: Sequence[nn.Parameter], rates: Sequence[float]) -> None:
        self._parameters = parameters
        self.moments = [
            (parameter.new_zeros((), dtype=torch.float32), torch.zeros_like(parameter), torch.zeros_like(parameter))
            for parameter in parameters
        ]
        """For each parameter: its step count, first moment and second moment."""
        self._groups: dict[tuple[float, torch.dtype], list[tuple[Tensor, ...]]] = {}
        for parameter, rate, state_tensors in zip(parameters, rates, self.moments, strict=True):
            self._groups.setdefault((rate, parameter.dtype), []).append((parameter, *state_tensors))

    def clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self, lr_scale: float) -> None:
        """`lr_scale` multiplies every rate. Parameters without a gradient are skipped. Call it under `no_grad`."""
        for (rate, _), group in self._groups.items():
            with_gradients = [(gradient, *tensors) for tensors in group if (gradient := tensors[0].grad) is not None]
            if with_gradients:
                gradients, parameters, steps, means, squares = zip(*with_gradients, strict=True)
                torch_private.foreach_add_(steps, 1)
                torch_private.fused_adam_(
                    parameters, gradients, means, squares, (), steps, lr=rate * lr_scale, **_KERNEL_OPTIONS
                )

    def flush_negligible_moments(self) -> None:
        """A dead unit's moments would decay to subnormal numbers and stay there, which Intel's CPUs are slow at."""
        for _, *moments in self.moments:
            for moment in moments:
                moment.masked_fill_(moment.abs() < NEGLIGIBLE, 0)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{index}/{name}": tensor
            for index, state_tensors in enumerate(self.moments)
            for name, tensor in zip(_STATE_KEYS, state_tensors, strict=True)
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
