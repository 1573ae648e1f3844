"""Memory as a recurrent state."""

import torch
from torch import Tensor, nn

from offline_rl.models.settings import LSTMSettings


class LSTMMemory(nn.Module):
    def __init__(self, settings: LSTMSettings) -> None:
        super().__init__()
        self.lstm = nn.LSTM(settings.size, settings.size, settings.layers, batch_first=True)
        self.state_shape = (2, settings.layers, settings.size)
        # Chrono initialisation (Tallec and Ollivier 2018): the cells start out remembering over every span trained on.
        with torch.no_grad():
            for layer in range(settings.layers):
                write, keep, _, _ = self.lstm.get_parameter(f"bias_ih_l{layer}").chunk(4)
                keep.uniform_(1, settings.burn_in + settings.sequence_length).log_()
                write.copy_(-keep)

    def forward(self, inputs: Tensor, mask: Tensor, at: Tensor) -> Tensor:
        """[sequences, time, size] to the outputs at the positions `at`: [sequences, rows, size]."""
        # Moving each sequence's padding to its end lets every state start from zero at the episode's first step.
        padding = mask.int().argmax(dim=1, keepdim=True)
        order = (torch.arange(mask.shape[1], device=mask.device) + padding) % mask.shape[1]
        outputs: Tensor = self.lstm(inputs.take_along_dim(order[..., None], dim=1))[0]
        return outputs.take_along_dim((at - padding)[..., None], dim=1)

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step for [rows, size], with a state [rows, *state_shape] that starts as zeros."""
        # Written out, since torch's own operator cannot be exported for batches of any size.
        after = []
        for layer in range(self.lstm.num_layers):
            own = {
                name: getattr(self.lstm, f"{name}_l{layer}")
                for name in ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
            }
            gates = nn.functional.linear(inputs, own["weight_ih"], own["bias_ih"])
            gates = gates + nn.functional.linear(state[:, 0, layer], own["weight_hh"], own["bias_hh"])
            write, keep, candidate, show = gates.chunk(4, dim=1)
            cell = keep.sigmoid() * state[:, 1, layer] + write.sigmoid() * candidate.tanh()
            inputs = show.sigmoid() * cell.tanh()
            after.append(torch.stack([inputs, cell], dim=1))
        return inputs, torch.stack(after, dim=2)
