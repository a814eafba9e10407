"""An architecture with what surrounds it: scaling, a linear path, and optionally the power flow."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pydsse.estimators.networks.baselines import Recurrent, Transformer
from pydsse.estimators.networks.perceptron import Perceptron
from pydsse.estimators.networks.scaling import CLIP, Inputs, Outputs
from pydsse.estimators.networks.settings import Settings
from pydsse.estimators.networks.twin import Twin
from pydsse.metering.channels import ANGLES, Channels
from pydsse.physics.flow_layer import solve_tensors
from pydsse.physics.solver import TOLERANCE, Solver

ARCHITECTURES: dict[str, Callable[[Tensor, int, Settings], nn.Module]] = {
    "dt": Twin,
    "pinn": Perceptron,
    "mlp": Perceptron,
    "lstm": Recurrent,
    "transformer": Transformer,
}


class Network(nn.Module):
    """Its targets are the voltages' real and imaginary parts or, under the physics layer, the set points' and the source."""

    linear: Tensor
    reach: Tensor
    usual_state: Tensor

    def __init__(self, kind: str, settings: Settings, channels: Channels, outputs: Outputs) -> None:
        super().__init__()
        self.settings, self.feeder, self.outputs = settings, channels.feeder, outputs
        self.inputs = Inputs(torch.tensor(channels.of(*ANGLES)), with_mask=settings.refined)
        is_power = torch.tensor(channels.of("p", "q", "i", "iang")).repeat(1 + settings.refined)
        self.core = ARCHITECTURES[kind](is_power, outputs.count, settings)
        # The linear path is fitted by least squares, and the architecture learns what it leaves.
        self.register_buffer("linear", torch.zeros(len(is_power) * settings.refined, outputs.count))
        self.register_buffer("reach", torch.ones(outputs.count))
        self.register_buffer("usual_state", torch.tensor(self.feeder.state))

    def forward(self, features: Tensor) -> Tensor:
        """(batch, window, features) to coefficients for the window's last steps: all of them, or one."""
        if not self.settings.refined:
            return self.core(features)
        learned = self.core(features.clamp(-CLIP, CLIP))
        return torch.addcmul(features[:, -learned.shape[1] :] @ self.linear, learned, self.reach)

    def voltages(self, coefficients: Tensor, state: Tensor) -> Tensor:
        """Complex volts (..., nodes); NaN where the physics layer finds no solution."""
        targets = self.outputs.decode(coefficients)
        if self.settings.physics != "layer":
            return torch.view_as_complex(targets.unflatten(-1, (-1, 2)))
        power = torch.complex(targets[..., :-1:2], targets[..., 1::2])
        return solve_tensors(Solver.of(self.feeder), power, targets[..., -1], state, TOLERANCE / 100)[0]
