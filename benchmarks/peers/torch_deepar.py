"""The twin of `deepar`, with its Student's t head."""

import math

import torch
from torch_layers import Forecaster, Given, positive


class DeepAR(Forecaster):
    def __init__(self, given: Given) -> None:
        super().__init__()
        settings = given.settings
        layers = sorted({x.rpartition("/")[0] for x in given.left if x.startswith("net/lstms/")})
        self.lstm = given.lstm(*layers, dropout=given.rate("net/dropout"))
        self.output = given.linear("net/output")
        self.steps = settings["context"] + settings["horizon"]
        places = settings["lookback"] + torch.arange(self.steps)
        self.register_buffer("lagged", places[:, None] - torch.tensor(settings["lags"]))

    def losses(
        self, values: torch.Tensor, observed: torch.Tensor, zero: torch.Tensor, scale: torch.Tensor
    ) -> torch.Tensor:
        level = torch.tanh(zero / 8).expand(self.steps, -1, -1)
        inputs = torch.cat([values[:, self.lagged].transpose(0, 1), level], -1)
        centre, width, third = self.output(self.lstm(inputs)[0]).float().permute(2, 1, 0)
        width, freedom = positive(width), 2 + 2 * positive(third)
        squared = ((values[:, -self.steps :] - centre) / width).square()
        gammas = torch.lgamma(freedom / 2) - torch.lgamma((freedom + 1) / 2)
        normaliser = torch.log(scale * width * (math.pi * freedom).sqrt()) + gammas
        return normaliser + (freedom + 1) / 2 * torch.log1p(squared / freedom)
