"""Train the small recogniser on random lines in a plain PyTorch loop, in PyTorch's environment.

Usage: torch_recognizer.py BATCH EPOCHS LINES WIDTH CLASSES LABELS
"""

import json
import sys
import time
from pathlib import Path

import torch
from torch import nn
from usage import gigabytes


class Recognizer(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        # Pooling comes first, as in jaxtrain: the result is the same, and quicker.
        self.convolutions = nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(), nn.Dropout2d(0.1)),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(), nn.Dropout2d(0.1)),
        ).to(memory_format=torch.channels_last)
        self.lstm = nn.LSTM(12 * 64, 100, bidirectional=True)
        self.output = nn.Sequential(nn.Dropout(0.5), nn.Linear(200, classes), nn.LogSoftmax(-1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        columns = self.convolutions(images).permute(3, 0, 2, 1).flatten(2)
        return self.output(self.lstm(columns)[0])


def main(batch: int, epochs: int, lines: int, width: int, classes: int, length: int) -> None:
    images = torch.randint(256, (lines, 1, 48, width), dtype=torch.uint8)
    labels = torch.randint(1, classes, (lines, length))
    net, ends, cpu_at_ends = Recognizer(classes), [], []
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    for _ in range(epochs):
        for rows in torch.randperm(lines).split(batch):
            scores = net((images[rows] / 255).to(memory_format=torch.channels_last))
            sizes = [len(scores)] * len(rows), [length] * len(rows)
            optimizer.zero_grad()
            nn.functional.ctc_loss(scores, labels[rows], *sizes).backward()
            optimizer.step()
        ends.append(time.time())
        cpu_at_ends.append(time.process_time())
    seen = {"epoch_ends": ends, "peak GB": gigabytes(), "versions": {"torch": torch.__version__}}
    Path("probe.json").write_text(json.dumps(seen | {"cpu_at_ends": cpu_at_ends}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
