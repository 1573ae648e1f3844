"""Adam, straight on torch's fused kernel.

`torch.optim.Adam` calls the same kernel, but imports the compiler, and spends longer around it than in it.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from offline_rl.private_apis import torch_private

_KEPT = ("step", "exp_avg", "exp_avg_sq")
BETAS, EPSILON, NEGLIGIBLE = (0.9, 0.999), 1e-8, 1e-25
_CONSTANTS = dict(beta1=BETAS[0], beta2=BETAS[1], eps=EPSILON, weight_decay=0.0, amsgrad=False, maximize=False)  # noqa: C408
FORGET_EVERY = 100
"""In so many steps a moment shrinks by 3e-5 at most, so one that is not negligible stays a normal number."""


class Adam:
    def __init__(self, parameters: Sequence[nn.Parameter], rates: Sequence[float]) -> None:
        self._parameters = parameters
        self.moments = [
            (own.new_zeros((), dtype=torch.float32), torch.zeros_like(own), torch.zeros_like(own)) for own in parameters
        ]
        self._groups: dict[tuple[float, torch.dtype], list[tuple[Tensor, ...]]] = {}
        for parameter, rate, kept in zip(parameters, rates, self.moments, strict=True):
            self._groups.setdefault((rate, parameter.dtype), []).append((parameter, *kept))

    def clear_gradients(self) -> None:
        for own in self._parameters:
            own.grad = None

    def step(self, factor: float) -> None:
        """`factor` scales every rate. A parameter without a gradient is left as it is. Call it without autograd."""
        for (rate, _), group in self._groups.items():
            if moving := [(gradient, *own) for own in group if (gradient := own[0].grad) is not None]:
                gradients, parameters, steps, means, squares = zip(*moving, strict=True)
                torch_private.foreach_add_(steps, 1)
                torch_private.fused_adam_(
                    parameters, gradients, means, squares, (), steps, lr=rate * factor, **_CONSTANTS
                )

    def forget_negligible(self) -> None:
        """A dead unit's moments would decay to subnormal numbers and stay there, which Intel's CPUs are slow at."""
        for _, *moments in self.moments:
            for moment in moments:
                moment.masked_fill_(moment.abs() < NEGLIGIBLE, 0)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{at}/{name}": tensor
            for at, kept in enumerate(self.moments)
            for name, tensor in zip(_KEPT, kept, strict=True)
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, own in self.state().items():
            own.copy_(state[name])
