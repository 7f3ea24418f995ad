"""The twin of a VGSL recogniser, for the kinds of layer in the default spec."""

import torch
from torch import nn
from torch_layers import Given


class VGSL(nn.Module):
    """Maps images (rows, 1, height, width) to logits (frames, rows, classes)."""

    def __init__(self, given: Given, prefix: str = "") -> None:
        super().__init__()
        self.on_images, self.on_columns = nn.Sequential(), nn.ModuleList()
        layers = self.on_images
        for name, kind, letters, arguments in given.settings["vgsl"]:
            layer, numbers = f"{prefix}layers/{name}", arguments.split(",")
            if (kind, letters, len(numbers)) == ("C", "r", 3):
                layers.extend([given.convolution(layer), nn.ReLU(inplace=True)])
            elif kind == "Mp" and len(numbers) == 2:
                # Before the activation, as in jaxtrain: the result is the same, and quicker.
                is_activated = len(layers) > 0 and isinstance(layers[-1], nn.ReLU)
                layers.insert(len(layers) - is_activated, nn.MaxPool2d([*map(int, numbers)]))
            elif kind == "Gn":
                layers.append(given.group_norm(f"{layer}/norm", int(arguments)))
            elif (kind, arguments) == ("S", "1(1x0)1,3"):
                layers = self.on_columns
            elif (kind, letters) == ("L", "bx"):
                layers.append(given.lstm(f"{layer}/cell"))
            elif kind == "Do" and len(numbers) == 1:
                layers.append(nn.Dropout(given.rate(f"{layer}/drop")))
            elif kind == "O":
                layers.append(given.linear(layer))
            else:
                raise ValueError(f"The twin has no layer {kind}{letters}{arguments}. Add it.")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.read(self.on_images(images).permute(3, 0, 2, 1).flatten(2))

    def read(self, x: torch.Tensor) -> torch.Tensor:
        """Apart from `forward`, or `torch.compile` would give up on all of it at the first LSTM."""
        for layer in self.on_columns:
            x = layer(x)[0] if isinstance(layer, nn.LSTM) else layer(x)
        return x
