"""The interactive attention "digital twin". Equation numbers are its paper's."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pydsse.neural.settings import Settings


class GroupedQueryAttention(nn.Module):
    """Equation 4, causal. The heads of a group share one key and one value."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.heads = settings.heads
        self.groups = settings.groups
        self.project = nn.Linear(
            settings.width, settings.width // self.heads * (self.heads + 2 * self.groups)
        )
        self.merge = nn.Linear(settings.width, settings.width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project(x).unflatten(-1, (self.heads + 2 * self.groups, -1)).transpose(1, 2)
        query, key, value = parts.split([self.heads, self.groups, self.groups], dim=1)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return self.merge(attended.transpose(1, 2).flatten(2))


class Branch(nn.Module):
    """One kind of reading's half of a fusion block."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width = settings.width
        hidden = settings.feedforward
        self.attend = nn.Sequential(nn.LayerNorm(width), GroupedQueryAttention(settings))
        self.gate = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Its features, and the gated share of them that the other branch gets."""
        features = x + self.attend(x)
        return features, self.gate(features) * features


class FusionBlock(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.power = Branch(settings)
        self.voltage = Branch(settings)

    def forward(self, power: Tensor, voltage: Tensor) -> tuple[Tensor, Tensor]:
        power, from_power = self.power(power)
        voltage, from_voltage = self.voltage(voltage)
        return power + from_voltage, voltage + from_power  # equations 5 and 6


class Twin(nn.Module):
    def __init__(self, is_power: Tensor, outputs: int, settings: Settings) -> None:
        super().__init__()
        width = settings.width
        self.order: Tensor
        self.register_buffer("order", torch.argsort(~is_power, stable=True), persistent=False)
        self.sizes = [int(is_power.sum()), int((~is_power).sum())]
        self.projections = nn.ModuleList(nn.Linear(max(size, 1), width) for size in self.sizes)  # equation 3
        self.position = nn.Parameter(0.1 * torch.randn(settings.window, width))
        self.blocks = nn.ModuleList(FusionBlock(settings) for _ in range(settings.blocks))
        self.outputs = nn.ModuleList(nn.Linear(width, width) for _ in self.sizes)
        self.last = nn.Linear(2 * width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        parts = features.index_select(-1, self.order).split(self.sizes, dim=-1)
        power, voltage = (
            project(part if part.shape[-1] else functional.pad(part, (0, 1)))
            + self.position[: features.shape[1]]
            for project, part in zip(self.projections, parts, strict=True)
        )
        for block in self.blocks:
            power, voltage = block(power, voltage)
        return self.last(torch.cat([self.outputs[0](power), self.outputs[1](voltage)], dim=-1))  # equation 7
