"""The small model that pool.py's workers import."""

import time
from pathlib import Path
from typing import Any


class Square:
    def __init__(self, number: int, seconds: float) -> None:
        self.number, self.seconds = number, seconds

    def fit(self, dataset: Any, *, workdir: Path, reweighter: Any = None) -> None:
        time.sleep(self.seconds)
        self.square = self.number**2

    def predict(self, dataset: Any) -> int:
        return self.square

    def save(self, folder: Path) -> None:
        (folder / "square").write_text(str(self.square))

    def load(self, folder: Path) -> None:
        self.square = int((folder / "square").read_text())
