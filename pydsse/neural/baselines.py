"""The digital-twin paper's two baselines."""

import torch
from torch import Tensor, nn

from pydsse.neural.settings import Settings


class Recurrent(nn.Module):
    def __init__(self, is_power: Tensor, outputs: int, settings: Settings) -> None:
        super().__init__()
        self.lstm = nn.LSTM(len(is_power), settings.width, settings.blocks, batch_first=True)
        self.last = nn.Linear(settings.width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.last(self.lstm(features)[0])


class Transformer(nn.Module):
    """An encoder, then a bidirectional LSTM. That reads the whole window, so only the last step is given."""

    def __init__(self, is_power: Tensor, outputs: int, settings: Settings) -> None:
        super().__init__()
        width = settings.width
        self.project = nn.Linear(len(is_power), width)
        self.position = nn.Parameter(0.1 * torch.randn(settings.window, width))
        self.encoder = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, settings.heads, settings.feedforward, 0.0, batch_first=True, norm_first=True
                )
                for _ in range(settings.blocks)
            )
        )
        self.lstm = nn.LSTM(width, (width + 1) // 2, batch_first=True, bidirectional=True)
        self.last = nn.Linear(2 * self.lstm.hidden_size, outputs)

    def forward(self, features: Tensor) -> Tensor:
        encoded = self.encoder(self.project(features) + self.position[: features.shape[1]])
        return self.last(self.lstm(encoded)[0][:, -1:])
