"""The linear path beside a network: a linear estimate that is conditioned on whichever readings arrived."""

import math

import torch
from torch import Tensor, nn

from pydsse.estimator.factor_analysis import factor_analysis
from pydsse.metering.last_reports import latest_report

LEAST_VARIANCE = 1e-6  # of a standardised reading; keeps exact readings from making the solve singular
FITTING_STEPS = 4096


def affordable_rank(channels: int, solved_in_training: bool) -> int:
    """A snapshot costs about rank² · (channels + 100) products. Exact, complete readings cost none."""
    budget = 1e6 if solved_in_training else 1.2e7
    return min(channels, max(32, math.isqrt(int(budget / (channels + 100)))))


class LinearPath(nn.Module):
    """Models the standardised readings as  x = loadings · z + e,  with z ~ N(0, I) and e ~ N(0, own).

    A fixed linear map has one set of weights for every pattern of gaps. This conditions z on each
    snapshot's own pattern and sigmas, and so completes the readings; `weights` maps those to the outputs.
    """

    loadings: Tensor  # (channels, rank)
    own: Tensor  # (channels,)
    drift: Tensor  # (controls,) the variance of a change over one step
    weights: Tensor  # (channels, outputs)
    reach: Tensor  # (outputs,) the standard deviation of what the path leaves for the network to learn

    def __init__(self, is_control: Tensor, rank: int, outputs: int) -> None:
        super().__init__()
        channels = len(is_control)
        self.controls = is_control.nonzero()[:, 0].tolist()
        self.register_buffer("loadings", torch.zeros(channels, min(rank, channels), dtype=torch.float64))
        self.register_buffer("own", torch.ones(channels, dtype=torch.float64))
        self.register_buffer("drift", torch.ones(len(self.controls), dtype=torch.float64))
        self.register_buffer("weights", torch.zeros(channels, outputs))
        self.register_buffer("reach", torch.ones(outputs))

    def fit_readings(self, clean: Tensor, sigma: Tensor) -> None:
        """From consecutive steps (steps, channels) of true values, and the sigmas that their readings have."""
        self.drift = clean[:, self.controls].diff(dim=0).double().square().mean(0)
        values = clean[:: 1 + len(clean) // FITTING_STEPS].double().cpu().numpy()
        noise = sigma.square().mean(0).double().cpu().numpy() + LEAST_VARIANCE
        factors = factor_analysis(
            values, noise, self.loadings.shape[1], noise_is_in_data=False, tolerance=1e-6
        )
        self.loadings.copy_(torch.from_numpy(factors.loadings))
        self.own.copy_(torch.from_numpy(factors.own + LEAST_VARIANCE))

    def fit_weights(self, fitting: tuple[Tensor, Tensor], held_out: tuple[Tensor, Tensor]) -> None:
        """Ridge regression from completed readings to outputs. The penalty falls while the held-out pair gains."""
        x, y = (tensor.double() for tensor in fitting)
        held_x, held_y = (tensor.double() for tensor in held_out)
        gram = x.T @ x / len(x)
        cross = x.T @ y / len(x)
        least_error = math.inf
        for exponent in range(0, -9, -1):
            penalty = gram.new_full((len(gram),), 10.0**exponent).diag()
            weights = torch.cholesky_solve(cross, torch.linalg.cholesky_ex(gram + penalty).L)
            variance = (held_x @ weights - held_y).square().mean(0)
            if not float(variance.sum()) < least_error:
                break
            least_error = float(variance.sum())
            self.weights = weights.float().contiguous()
            self.reach = variance.sqrt().float()

    def completed(self, readings: Tensor, sigma: Tensor) -> Tensor:
        """The expected true readings, for (batch, window, channels) with NaN for gaps."""
        if not (sigma.any() or readings.isnan().any()):
            return readings
        x = readings.double()
        noise = sigma.double().square()
        rank = self.loadings.shape[1]
        self._carry_controls(x, noise)
        precision = (self.own + noise).reciprocal_().masked_fill_(x.isnan(), 0)
        outer = (self.loadings[:, :, None] * self.loadings[:, None]).flatten(1)
        information = (precision @ outer).unflatten(-1, (rank, rank))
        information.diagonal(dim1=-2, dim2=-1).add_(1)
        projected = (precision * x.nan_to_num_()) @ self.loadings
        z = torch.cholesky_solve(projected[..., None], torch.linalg.cholesky_ex(information).L)[..., 0]
        return torch.lerp(z @ self.loadings.T, x, self.own * precision).float()

    def _carry_controls(self, x: Tensor, noise: Tensor) -> None:
        """Taps rarely move, so an earlier report stands in for a missing one, with the variance that its age adds."""
        if not self.controls or x.shape[1] == 1:
            return
        values = x[..., self.controls]
        latest = latest_report(~values.isnan().cpu().numpy(), axis=1)
        step = torch.from_numpy(latest.clip(0)).to(x.device)  # before any report, step 0 is a gap too
        age = torch.arange(x.shape[1], device=x.device)[:, None] - step
        x[..., self.controls] = values.gather(1, step)
        noise[..., self.controls] = noise[..., self.controls].gather(1, step) + age * self.drift
