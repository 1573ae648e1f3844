"""Memory as a recurrent state."""

import torch
from torch import Tensor, nn

from offline_rl.models.settings import LSTMSettings


class LSTMMemory(nn.Module):
    def __init__(self, settings: LSTMSettings) -> None:
        super().__init__()
        self.lstm = nn.LSTM(settings.size, settings.size, settings.layers, batch_first=True)
        self.state_shape = (2, settings.layers, settings.size)

    def forward(self, inputs: Tensor, mask: Tensor, at: Tensor) -> Tensor:
        """[sequences, time, size] to the outputs at the positions `at`: [sequences, rows, size]."""
        # Moving each sequence's padding to its end lets every state start from zero at the episode's first step.
        padding = mask.int().argmax(dim=1, keepdim=True)
        order = (torch.arange(mask.shape[1], device=mask.device) + padding) % mask.shape[1]
        outputs: Tensor = self.lstm(inputs.take_along_dim(order[..., None], dim=1))[0]
        return outputs.take_along_dim((at - padding)[..., None], dim=1)

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step for [rows, size], with a state [rows, *state_shape] that starts as zeros."""
        hidden, cell = state.permute(1, 2, 0, 3).contiguous()
        outputs, after = self.lstm(inputs[:, None], (hidden, cell))
        return outputs[:, 0], torch.stack(after).permute(2, 0, 1, 3)
