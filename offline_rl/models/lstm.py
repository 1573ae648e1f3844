"""Memory as an LSTM."""

import torch
from torch import Tensor, nn

from offline_rl.models.settings import LSTMSettings


class LSTMMemory(nn.Module):
    def __init__(self, settings: LSTMSettings) -> None:
        super().__init__()
        self.lstm = nn.LSTM(settings.size, settings.size, settings.layers, batch_first=True)
        self.state_shape = (2, settings.layers, settings.size)
        # Chrono initialisation (Tallec and Ollivier 2018): the initial time constants span a training sequence.
        with torch.no_grad():
            for layer in range(settings.layers):
                input_bias, forget_bias, _, _ = self.lstm.get_parameter(f"bias_ih_l{layer}").chunk(4)
                forget_bias.uniform_(1, settings.burn_in + settings.sequence_length).log_()
                input_bias.copy_(-forget_bias)

    def forward(self, inputs: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        """[sequences, time, size] to the outputs at `positions`: [sequences, rows, size]."""
        # Moving each sequence's padding to its end makes the state start from zero at the episode's first step.
        padding = mask.int().argmax(dim=1, keepdim=True)
        order = (torch.arange(mask.shape[1], device=mask.device) + padding) % mask.shape[1]
        outputs: Tensor = self.lstm(inputs.take_along_dim(order[..., None], dim=1))[0]
        return outputs.take_along_dim((positions - padding)[..., None], dim=1)

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step for [rows, size], with a state [rows, *state_shape] that starts as zeros."""
        # Written out, since torch's LSTM operator cannot be exported with a dynamic batch size.
        next_state = []
        for layer in range(self.lstm.num_layers):
            parameters = {
                name: getattr(self.lstm, f"{name}_l{layer}")
                for name in ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
            }
            gates = nn.functional.linear(inputs, parameters["weight_ih"], parameters["bias_ih"])
            gates = gates + nn.functional.linear(state[:, 0, layer], parameters["weight_hh"], parameters["bias_hh"])
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
            cell = forget_gate.sigmoid() * state[:, 1, layer] + input_gate.sigmoid() * candidate.tanh()
            inputs = output_gate.sigmoid() * cell.tanh()
            next_state.append(torch.stack([inputs, cell], dim=1))
        return inputs, torch.stack(next_state, dim=2)
