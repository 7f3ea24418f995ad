"""The twin of `conformer`, with PyTorch's fused attention."""

import torch
from torch import nn
from torch_layers import Given
from torch_vgsl import VGSL


class Conformer(nn.Module):
    """Maps images (rows, 1, height, width) to logits (frames, rows, classes)."""

    def __init__(self, given: Given) -> None:
        super().__init__()
        self.stem, self.blocks = VGSL(given, "stem/"), nn.Sequential()
        while given.has(layer := f"blocks/{len(self.blocks)}"):
            self.blocks.append(Block(given, layer))
        self.output = given.linear("output")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.output(self.blocks(self.stem(images).transpose(0, 1))).transpose(0, 1)


class Block(nn.Module):
    def __init__(self, given: Given, layer: str) -> None:
        super().__init__()
        self.heads = given.settings["heads"]
        self.first, self.second = (
            nn.Sequential(
                given.layer_norm(f"{layer}/{name}/layers/0"),
                given.linear(f"{layer}/{name}/layers/1"),
                nn.SiLU(),
                given.linear(f"{layer}/{name}/layers/3"),
            )
            for name in ("first", "second")
        )
        self.project = nn.Sequential(
            given.layer_norm(f"{layer}/attention_norm"), given.linear(f"{layer}/attention/project")
        )
        self.merge = given.linear(f"{layer}/attention/merge")
        self.gate = nn.Sequential(
            given.layer_norm(f"{layer}/convolution_norm"),
            given.linear(f"{layer}/convolution/gate"),
            nn.GLU(),
        )
        kernel = given.left.pop(f"{layer}/convolution/kernel")
        self.kernel = nn.Parameter(kernel.T[:, None].contiguous())
        self.after_convolution = nn.Sequential(
            given.layer_norm(f"{layer}/convolution/norm"),
            nn.SiLU(),
            given.linear(f"{layer}/convolution/output"),
        )
        self.norm = given.layer_norm(f"{layer}/norm")
        self.dropout = nn.Dropout(given.rate(f"{layer}/dropout"))

        pairs, frames = kernel.shape[1] // self.heads // 2, given.settings["frames"]
        angles = torch.arange(frames)[:, None] / 10_000 ** (torch.arange(pairs) / pairs)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.dropout(self.first(x)) / 2
        x = x + self.dropout(self.attend(x))
        x = x + self.dropout(self.convolve(x))
        return self.norm(x + self.dropout(self.second(x)) / 2)

    def attend(self, x: torch.Tensor) -> torch.Tensor:
        split = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        first, second = split[:2].chunk(2, -1)
        turned = first * self.cos - second * self.sin, first * self.sin + second * self.cos
        queries, keys = torch.cat(turned, -1).to(split.dtype)
        attended = nn.functional.scaled_dot_product_attention(queries, keys, split[2])
        return self.merge(attended.transpose(1, 2).flatten(2))

    def convolve(self, x: torch.Tensor) -> torch.Tensor:
        features, _, size = self.kernel.shape
        y = nn.functional.conv1d(self.gate(x).mT, self.kernel, padding=size // 2, groups=features)
        return self.after_convolution(y.mT)
