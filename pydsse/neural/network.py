"""An architecture with what surrounds it: scaling, a linear path, and optionally the power flow."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pydsse.metering.channels import Channels
from pydsse.metering.quantities import ANGLES
from pydsse.neural.baselines import Recurrent, Transformer
from pydsse.neural.linear_path import LinearPath
from pydsse.neural.perceptron import Perceptron
from pydsse.neural.scaling import CLIP, Inputs, Outputs
from pydsse.neural.settings import Settings
from pydsse.neural.twin import Twin
from pydsse.physics.flow_layer import solve_tensors
from pydsse.physics.solver import TOLERANCE

ARCHITECTURES: dict[str, Callable[[Tensor, int, Settings], nn.Module]] = {
    "dt": Twin,
    "pinn": Perceptron,
    "mlp": Perceptron,
    "lstm": Recurrent,
    "transformer": Transformer,
}


class Network(nn.Module):
    """Its targets are the voltages' real and imaginary parts or, under the physics layer, the set points' and the source."""

    usual_state: Tensor

    def __init__(self, kind: str, settings: Settings, channels: Channels, outputs: Outputs) -> None:
        super().__init__()
        self.settings = settings
        self.feeder = channels.feeder
        self.outputs = outputs
        self.inputs = Inputs(torch.tensor(channels.of(*ANGLES)))
        is_power = torch.tensor(channels.of("p", "q", "i", "iang"))
        if settings.refined:  # the mask of gaps follows the readings
            is_power = is_power.repeat(2)
        self.core = ARCHITECTURES[kind](is_power, outputs.count, settings)
        is_control = torch.tensor(channels.place == "control")
        self.path = LinearPath(is_control, settings.rank, outputs.count) if settings.rank else None
        self.register_buffer("usual_state", torch.tensor(self.feeder.state))

    @property
    def device(self) -> torch.device:
        return self.usual_state.device

    def forward(
        self, readings: Tensor, sigma: Tensor, completed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Takes standardised (batch, window, channels), with NaN for gaps, and the path's completion if it is known.

        Gives the coefficients of the window's last steps (all, or one), and the readings as the network saw them.
        """
        hidden = readings.isnan()
        if self.path is not None:
            filled = self.path.completed(readings, sigma) if completed is None else completed
        elif self.settings.refined:
            filled = readings.masked_fill(hidden, 0)
        else:  # a gap reads as 0 kW or 0 V
            zero = self.inputs.standardised(torch.zeros_like(self.inputs.mean))
            filled = torch.where(hidden, zero, readings)
        features = filled.clamp(-CLIP, CLIP)
        learned = self.core(torch.cat([features, hidden], dim=-1) if self.settings.refined else features)
        if self.path is None:
            return learned, filled
        linear = filled[:, -learned.shape[1] :] @ self.path.weights
        return torch.addcmul(linear, learned, self.path.reach), filled

    def voltages(self, coefficients: Tensor, state: Tensor | None) -> Tensor:
        """Complex volts (..., nodes); NaN where the physics layer finds no solution."""
        targets = self.outputs.decode(coefficients)
        if self.settings.physics != "layer":
            return torch.view_as_complex(targets.unflatten(-1, (-1, 2)))
        power = torch.complex(targets[..., :-1:2], targets[..., 1::2])
        return solve_tensors(self.feeder, power, targets[..., -1], state, TOLERANCE / 100)[0]
