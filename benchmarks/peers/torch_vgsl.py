"""The twin of a VGSL recogniser, for the kinds of layer in the usual network."""

import torch
from torch import nn
from torch_layers import Given


class VGSL(nn.Module):
    """Maps images (rows, 1, height, width) to logits (frames, rows, classes)."""

    def __init__(self, given: Given, prefix: str = "") -> None:
        super().__init__()
        items = given.settings["vgsl"]["items"]
        first = next(place for place, item in enumerate(items) if item.get("kind") in ("L", "O"))
        self.on_images = in_series(given, prefix, items[:first])
        self.on_columns = in_series(given, prefix, items[first:])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.read(self.on_images(images)[:, :, 0].permute(2, 0, 1))

    def read(self, x: torch.Tensor) -> torch.Tensor:
        """Apart from `forward`, or `torch.compile` would give up on all of it at the first LSTM."""
        for layer in self.on_columns:
            x = layer(x)[0] if isinstance(layer, nn.LSTM) else layer(x)
        return x


def in_series(given: Given, prefix: str, items: list[dict]) -> nn.Sequential:
    layers = nn.Sequential()
    for item in items:
        if "items" in item and item["parallel"]:
            layers.append(SideBySide([in_series(given, prefix, [x]) for x in item["items"]]))
        elif "items" in item:
            layers.append(in_series(given, prefix, item["items"]))
        else:
            add_block(layers, given, f"{prefix}layers/{item['name']}", item)
    return layers


def add_block(layers: nn.Sequential, given: Given, layer: str, block: dict) -> None:
    kind, letters, arguments = block["kind"], block["letters"], block["arguments"]
    numbers = arguments.split(",")
    if kind == "C" and letters in ("r", "l") and len(numbers) in (3, 5):
        layers.append(given.convolution(layer, stride=[*map(int, numbers[3:])] or 1))
        if letters == "r":
            layers.append(nn.ReLU(inplace=True))
    elif kind == "Mp" and len(numbers) == 2:
        # Before the activation, as in jaxtrain: the result is the same, and quicker.
        is_activated = len(layers) > 0 and isinstance(layers[-1], nn.ReLU)
        layers.insert(len(layers) - is_activated, nn.MaxPool2d([*map(int, numbers)]))
    elif kind == "Gn":
        layers.append(given.group_norm(f"{layer}/norm", int(arguments)))
    elif (kind, arguments) == ("S", "1(1x0)1,3"):
        layers.append(HeightToChannels())
    elif kind == "A" and numbers[0] == "3":
        layers.append(SumOfChunks(int(numbers[1])))
    elif (kind, letters) == ("L", "bx"):
        layers.append(given.lstm(f"{layer}/cell"))
    elif kind == "Do" and len(numbers) == 1:
        layers.append(nn.Dropout(given.rate(f"{layer}/drop")))
    elif kind == "O":
        layers.append(given.linear(layer))
    elif kind != "I":
        raise ValueError(f"The twin has no layer {kind}{letters}{arguments}. Add it.")


class SideBySide(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class HeightToChannels(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.transpose(1, 2).flatten(1, 2)[:, :, None]


class SumOfChunks(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(1, (-1, self.channels)).sum(1)
