"""Read rendered lines of random words."""

from pathlib import Path

import numpy as np

import jaxtrain as jt
from jaxtrain.ocr import default_fonts, render

_WORDS = """
    the a of and in by with from over under near every some many few old new quick quiet bright
    dark frozen lazy wide small river valley mountain harbour market garden window letter page book
    ink paper press printer scribe clerk judge queen fox jackdaw ship wagon box jug key map reads
    writes copies keeps finds brings weighs marks fixes joins vexes
"""
_COUNTS = {"train": 400, "valid": 60, "test": 100}
_SHOWN = 5


def read_lines(folder: Path) -> list[str]:
    """Render lines, then train, reload and test a recogniser. Returns the lines of a report."""
    lines = _render_lines(folder / "lines")
    jt.ocr.train(
        lines["train"],
        valid=lines["valid"],
        epochs=20,
        patience=2,
        min_delta=0.005,
        workdir=folder / "ocr",
        overwrite=True,
    )

    recognizer = jt.ocr.load(folder / "ocr")
    scores = recognizer.test(lines["test"])
    report = [
        "Rendered text lines, tested on word pairs that training did not have",
        repr(recognizer.run),
        f"Character error rate {scores['cer']:.2%} on {scores['lines']} held-out lines.",
    ]
    shown = lines["test"][:_SHOWN]
    for path, prediction in zip(shown, recognizer.predict(shown), strict=True):
        truth = path.with_suffix(".gt.txt").read_text(encoding="utf-8")
        report.append(f"{path}  truth {truth!r:22} read {prediction.text!r}")
    return report


def _render_lines(folder: Path) -> dict[str, list[Path]]:
    rng, words, fonts = np.random.default_rng(0), _WORDS.split(), default_fonts()
    pairs = iter(rng.permutation([f"{first} {second}" for first in words for second in words]))
    lines: dict[str, list[Path]] = {}
    for part, count in _COUNTS.items():
        (folder / part).mkdir(parents=True, exist_ok=True)
        lines[part] = [folder / part / f"{number:03}.png" for number in range(count)]
        for path, text in zip(lines[part], pairs, strict=False):
            render(str(text), fonts[rng.integers(len(fonts))], rng).save(path)
            path.with_suffix(".gt.txt").write_text(text, encoding="utf-8")
    return lines
