"""PyTorch's own layers, made from jaxtrain's parameters, and what the forecasting twins share."""

import math
from typing import Any

import torch
from torch import nn


class Given:
    """jaxtrain's parameters by name. Each method takes a layer's, and returns that layer."""

    def __init__(self, parameters: dict[str, torch.Tensor], settings: dict[str, Any]) -> None:
        self.left, self.settings = dict(parameters), settings
        self._count = sum(x.numel() for x in parameters.values())

    def check_all_are_in(self, twin: nn.Module) -> None:
        count = sum(x.numel() for x in twin.parameters() if x.requires_grad)
        if self.left or count != self._count:
            raise ValueError(
                f"The twin trains {count:,} numbers, and jaxtrain {self._count:,}. "
                f"It has no place for {sorted(self.left)}. Make it follow the network."
            )

    def has(self, layer: str) -> bool:
        return any(name.startswith(f"{layer}/") for name in self.left)

    def parameter(self, name: str) -> nn.Parameter:
        return nn.Parameter(self.left.pop(name))

    def rate(self, layer: str) -> float:
        """Return the rate of a dropout layer."""
        return self.settings["dropout"][layer]

    def linear(self, layer: str) -> nn.Linear:
        kernel = self.left.pop(f"{layer}/kernel")
        made = nn.Linear(*kernel.shape, bias=f"{layer}/bias" in self.left)
        return self._filled(made, layer, kernel.T)

    def convolution(self, layer: str, **options: Any) -> nn.Conv2d:
        kernel = self.left.pop(f"{layer}/kernel")
        *size, inputs, outputs = kernel.shape
        options = {"padding": [(n - 1) // 2 for n in size], **options}
        made = nn.Conv2d(inputs, outputs, size, bias=f"{layer}/bias" in self.left, **options)
        return self._filled(made, layer, kernel.permute(3, 2, 0, 1))

    def group_norm(self, layer: str, groups: int) -> nn.GroupNorm:
        scale = self.left.pop(f"{layer}/scale")
        return self._filled(nn.GroupNorm(groups, len(scale)), layer, scale)

    def layer_norm(self, layer: str) -> nn.LayerNorm:
        scale = self.left.pop(f"{layer}/scale")
        return self._filled(nn.LayerNorm(len(scale), eps=1e-6), layer, scale)

    def lstm(self, *layers: str, dropout: float = 0) -> nn.LSTM:
        """Stack these layers in one module, which is one call of cuDNN. Time is the first axis."""
        directions, inputs, gates = self.left[f"{layers[0]}/input_kernel"].shape
        made = nn.LSTM(
            inputs, gates // 4, len(layers), dropout=dropout, bidirectional=directions == 2
        )
        for depth, layer in enumerate(layers):
            found = [
                self.left.pop(f"{layer}/{x}") for x in ("input_kernel", "hidden_kernel", "bias")
            ]
            for index, suffix in enumerate(("", "_reverse")[:directions]):
                *own, spare = (
                    getattr(made, f"{name}_l{depth}{suffix}")
                    for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
                )
                for parameter, values in zip(own, found, strict=True):
                    parameter.detach().copy_(values[index].t())
                spare.requires_grad_(False).zero_()  # jaxtrain has one bias where this has two.
        return made

    def _filled(self, made: Any, layer: str, weight: torch.Tensor) -> Any:
        made.weight.detach().copy_(weight)
        if made.bias is not None:
            made.bias.detach().copy_(self.left.pop(f"{layer}/bias"))
        return made


class Forecaster(nn.Module):
    """Scales each window by its own values, and weights the losses. There are no covariates."""

    def forward(self, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mean loss over all known steps, and each row's sum."""
        history = batch["history"]
        observed = (~history.isnan()).float()
        count = observed.sum(1, keepdim=True).clamp(min=1)
        loc = history.nan_to_num().sum(1, keepdim=True) / count
        spread = ((history - loc).nan_to_num().square().sum(1, keepdim=True) / count).sqrt()
        floor = 0.3 * torch.where(batch["movement"] > 0, batch["movement"], 1)
        scale = torch.maximum(spread, floor[:, None])
        values = (torch.cat([history, batch["future"]], 1) - loc) / scale
        zero = (batch["zero"][:, None] - loc) / scale
        losses = self.losses(values.nan_to_num(), observed, zero, scale)
        known = ~values[:, -losses.shape[1] :].isnan()
        rows = (losses * known).sum(1)
        return rows.sum() / known.sum(), rows

    def losses(
        self, values: torch.Tensor, observed: torch.Tensor, zero: torch.Tensor, scale: torch.Tensor
    ) -> torch.Tensor:
        """Return the losses of the last steps, in the units before scaling: (rows, steps).

        Args:
            values: The scaled history and future, (rows, history + horizon), 0 where missing.
            observed: 1 or 0, (rows, history).
            zero: Where 0 lies on each row's scale, (rows, 1).
            scale: What each row was divided by, (rows, 1).
        """
        raise NotImplementedError


def positive(x: torch.Tensor) -> torch.Tensor:
    """Map 0 to 1, and all numbers to positive ones, as jaxtrain's heads do."""
    return 1e-3 + (1 - 1e-3) / math.log(2) * nn.functional.softplus(2 * x)
