"""Several recognisers that were trained on different folds of the lines, and vote."""

import math
from collections.abc import Sequence

from jaxtrain._base import PathLike, note
from jaxtrain._run import Run, better_direction
from jaxtrain.ocr._readers import Reader
from jaxtrain.ocr._recognizer import Recognizer


class Ensemble(Recognizer):
    """What `train` returns with `ensemble=N`. Its members vote in `predict` and `test`.

    Attributes:
        members: Each network's own `Recognizer`.
        best: The number of the member that scored best on its validation lines. That one alone is
            `model`, aligns, is exported, and is what `load` starts a new training from.

    Examples:
        >>> lines = jt.ocr.synth(["one line"], "lines", count=2)
        >>> spec = "[1,16,0,1 Mp2,2 S1(1x0)1,3]"
        >>> both = jt.ocr.train(lines, spec=spec, ensemble=2, epochs=1, progress=False)
        >>> both.model is both.members[both.best].model
        True
        >>> both.export("best.safetensors")
    """

    def __init__(
        self, members: Sequence[Recognizer], run: Run, training_text: bytes | None
    ) -> None:
        self.members = list(members)
        self.best = min(range(len(members)), key=lambda index: _badness_of(members[index]))
        best = members[self.best]
        super().__init__(best._recipe, reader=best._reader)
        self.run, self._training_text = run, training_text
        for member in members:
            self._learnt |= member._learnt

    def __repr__(self) -> str:
        return f"Ensemble({len(self.members)} of {self.members[0]})"

    def export(self, file: PathLike, *, overwrite: bool = False) -> None:
        """Write the best member for kraken 7, which can't vote. Each of `members` exports too."""
        self.members[self.best].export(file, overwrite=overwrite)
        note(f"Wrote member {self.best}, the best of {len(self.members)} on its validation lines.")

    def _voters(self) -> list[Reader]:
        return [member._reader for member in self.members]


def _badness_of(member: Recognizer) -> float:
    """Return its best value of the monitored metric, with the sign that makes lower better."""
    if member.run is None or member.run.best_value is None:
        return math.inf
    stopper = member.run.config["stopper"]
    mode = better_direction(stopper["monitor"]) if stopper["mode"] == "auto" else stopper["mode"]
    return -member.run.best_value if mode == "max" else member.run.best_value
