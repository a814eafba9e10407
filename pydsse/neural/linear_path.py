"""The linear path beside a network: a linear estimate that is conditioned on whichever readings arrived."""

import math

import torch
from torch import Tensor, nn

LEAST_VARIANCE = 1e-6  # of a standardised reading; keeps exact readings from making the solve singular
FITTING_STEPS, FITTING_ROUNDS = 4096, 40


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
    reach: Tensor  # (outputs,) the size of what the path leaves for the network to learn

    def __init__(self, is_control: Tensor, rank: int, outputs: int) -> None:
        super().__init__()
        channels, self.controls = len(is_control), is_control.nonzero()[:, 0].tolist()
        self.register_buffer("loadings", torch.zeros(channels, min(rank, channels), dtype=torch.float64))
        self.register_buffer("own", torch.ones(channels, dtype=torch.float64))
        self.register_buffer("drift", torch.ones(len(self.controls), dtype=torch.float64))
        self.register_buffer("weights", torch.zeros(channels, outputs))
        self.register_buffer("reach", torch.ones(outputs))

    def fit_readings(self, clean: Tensor, sigma: Tensor) -> None:
        """Factor analysis of consecutive steps (steps, channels), by subspace iteration on the whitened readings."""
        self.drift = clean[:, self.controls].diff(dim=0).double().square().mean(0)
        x = clean[:: 1 + len(clean) // FITTING_STEPS].double()
        noise = sigma.square().mean(0).double() + LEAST_VARIANCE
        total, unexplained = x.square().mean(0) + noise, 0.3 * x.square().mean(0) + noise
        start = torch.randn(self.loadings.shape, generator=torch.Generator().manual_seed(0))
        axes = torch.linalg.qr(start.to(x)).Q
        for _ in range(FITTING_ROUNDS):
            scale = unexplained.sqrt()[:, None]
            covaried = (x.T @ (x @ (axes / scale)) / len(x) + noise[:, None] * axes / scale) / scale
            axes, strength, _ = torch.linalg.svd(covaried, full_matrices=False)
            self.loadings = (scale * axes * (strength - 1).clamp_min(0).sqrt()).contiguous()
            unexplained = (total - self.loadings.square().sum(1)).maximum(noise)
        self.own = unexplained - noise + LEAST_VARIANCE

    def fit_weights(self, fitting: tuple[Tensor, Tensor], held_out: tuple[Tensor, Tensor]) -> None:
        """Ridge regression from completed readings to outputs. The penalty falls while the held-out pair gains."""
        x, y, held_x, held_y = (tensor.double() for tensor in (*fitting, *held_out))
        gram, pull, least = x.T @ x / len(x), x.T @ y / len(x), math.inf
        for power in range(0, -9, -1):
            penalty = gram.new_full((len(gram),), 10.0**power).diag()
            weights = torch.cholesky_solve(pull, torch.linalg.cholesky_ex(gram + penalty).L)
            variance = (held_x @ weights - held_y).square().mean(0)
            if not float(variance.sum()) < least:
                break
            least = float(variance.sum())
            self.weights, self.reach = weights.float().contiguous(), variance.sqrt().float()

    def completed(self, readings: Tensor, sigma: Tensor) -> Tensor:
        """The expected true readings, for (batch, window, channels) with NaN for gaps."""
        if not (sigma.any() or readings.isnan().any()):
            return readings
        x, noise, rank = readings.double(), sigma.double().square(), self.loadings.shape[1]
        self._carry_controls(x, noise)
        precision = (self.own + noise).reciprocal_().masked_fill_(x.isnan(), 0)
        outer = (self.loadings[:, :, None] * self.loadings[:, None]).flatten(1)
        information = (precision @ outer).unflatten(-1, (rank, rank))
        information.diagonal(dim1=-2, dim2=-1).add_(1)
        pull = (precision * x.nan_to_num_()) @ self.loadings
        z = torch.cholesky_solve(pull[..., None], torch.linalg.cholesky_ex(information).L)[..., 0]
        return torch.lerp(z @ self.loadings.T, x, self.own * precision).float()

    def _carry_controls(self, x: Tensor, noise: Tensor) -> None:
        """Taps rarely move, so an earlier report stands in for a missing one, with the doubt that its age adds."""
        values, doubt = x[..., self.controls], noise[..., self.controls]
        for step in range(1, x.shape[1]):
            gap = values[:, step].isnan()
            values[:, step] = torch.where(gap, values[:, step - 1], values[:, step])
            doubt[:, step] = torch.where(gap, doubt[:, step - 1] + self.drift, doubt[:, step])
        x[..., self.controls], noise[..., self.controls] = values, doubt
