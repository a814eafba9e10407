"""Between physical units and a network's inputs and outputs. The statistics come from training data alone."""

import torch
from torch import Tensor, nn

CLIP = 10.0
FARTHEST = 60.0  # spreads; a load that barely ran in training must not swamp the linear path when it starts
LEAST_SPREAD = 1e-4  # of the mean absolute value
MAX_AXES = 256


def _statistics(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and the clamped standard deviation of the physics-informed paper's equation 7."""
    mean = values.nanmean(0).nan_to_num()
    spread = (values - mean).square().nanmean(0).sqrt().nan_to_num()
    return mean, spread.maximum(LEAST_SPREAD * values.abs().nanmean(0).nan_to_num()).clamp_min(1e-9)


class Inputs(nn.Module):
    """Readings (..., channels) with NaN for gaps, to standardised float32 features."""

    mean: Tensor
    spread: Tensor

    def __init__(self, is_angle: Tensor) -> None:
        super().__init__()
        self.angles = is_angle.nonzero()[:, 0].tolist()
        self.register_buffer("mean", torch.zeros(len(is_angle), dtype=torch.float64))
        self.register_buffer("spread", torch.ones(len(is_angle), dtype=torch.float64))

    def fit(self, readings: Tensor) -> None:
        radians = readings[:, self.angles].deg2rad()
        self.mean[self.angles] = torch.atan2(radians.sin().nansum(0), radians.cos().nansum(0)).rad2deg()
        self.mean, self.spread = _statistics(self._centred(readings) + self.mean)

    def _centred(self, readings: Tensor) -> Tensor:
        centred = readings - self.mean
        if self.angles:
            centred[..., self.angles] = (centred[..., self.angles] + 180) % 360 - 180
        return centred

    def standardised(self, readings: Tensor) -> Tensor:
        return (self._centred(readings) / self.spread).clamp_(-FARTHEST, FARTHEST).float()

    def scaled(self, sigma: Tensor) -> Tensor:
        return (sigma / self.spread).float()

    def physical(self, standardised: Tensor) -> Tensor:
        return torch.addcmul(self.mean, standardised.double(), self.spread)


class Outputs(nn.Module):
    """Real targets (..., size) as coefficients: standardised, and then along the training data's principal axes.

    A voltage on those axes obeys every linear law that all training voltages obey. Nodes across a
    closed switch stay tied, where a free output's microvolts would be amperes.
    """

    mean: Tensor
    spread: Tensor
    axes: Tensor  # (count, size); empty for a free output

    def __init__(self, size: int, axes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(size, dtype=torch.float64))
        self.register_buffer("axes", torch.zeros(axes, size, dtype=torch.float64))

    @property
    def count(self) -> int:
        return len(self.axes) or len(self.mean)

    @classmethod
    def fitted(cls, targets: Tensor, confined: bool) -> "Outputs":
        outputs = cls(targets.shape[1], 0)
        outputs.mean, outputs.spread = _statistics(targets)
        if confined:
            _, weight, axes = torch.svd_lowrank(
                outputs.encode(targets), min(MAX_AXES, *targets.shape), niter=1
            )
            outputs.axes = axes.T[: max(1, int((weight > 1e-7 * weight[0]).sum()))].contiguous()
        return outputs

    def encode(self, targets: Tensor) -> Tensor:
        standardised = (targets - self.mean) / self.spread
        return standardised @ self.axes.T if len(self.axes) else standardised

    def decode(self, coefficients: Tensor) -> Tensor:
        """In float64, since a switch multiplies the error of a voltage by up to 1e8."""
        standardised = coefficients.double() @ self.axes if len(self.axes) else coefficients.double()
        return torch.addcmul(self.mean, standardised, self.spread)
