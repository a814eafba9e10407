"""The network of the physics-informed paper: tanh layers on one snapshot."""

from torch import Tensor, nn

from pydsse.neural.settings import Settings


class Perceptron(nn.Module):
    def __init__(self, is_power: Tensor, outputs: int, settings: Settings) -> None:
        super().__init__()
        sizes = [len(is_power), *[settings.width] * settings.blocks]
        self.hidden = nn.Sequential(
            *(layer for size in sizes[:-1] for layer in (nn.Linear(size, settings.width), nn.Tanh()))
        )
        self.last = nn.Linear(settings.width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.last(self.hidden(features))
