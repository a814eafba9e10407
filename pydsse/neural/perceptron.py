"""The network of the physics-informed paper: tanh layers on one snapshot."""

from torch import Tensor, nn

from pydsse.neural.settings import Settings


class Perceptron(nn.Module):
    def __init__(self, is_power: Tensor, outputs: int, settings: Settings) -> None:
        super().__init__()
        self.hidden = nn.Sequential()
        size = len(is_power)
        for _ in range(settings.blocks):
            self.hidden.append(nn.Linear(size, settings.width))
            self.hidden.append(nn.Tanh())
            size = settings.width
        self.last = nn.Linear(settings.width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.last(self.hidden(features))
