"""Scoring predictions against their transcriptions."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein

from jaxtrain._base import PathLike, check_not_inputs, local_path, write_whole
from jaxtrain._text import in_columns
from jaxtrain.ocr._html import page
from jaxtrain.ocr._input._line import Skipped
from jaxtrain.ocr._predictions import Reading
from jaxtrain.ocr._text import describe

_CONFUSIONS = 20

Pixels = Callable[[Sequence[int]], list[Any]]
"""Gives the pixels of the scored lines with these indices."""
Losses = Callable[[], list[float]]


class Report(dict[str, Any]):
    """A dict of scores, which prints as a report. `Recognizer.test` and `score` make one.

    It has `cer`, `wer`, `chars`, `words`, `errors`, `insertions`, `deletions`, `substitutions`,
    `lines`, `skipped`, `scripts`, `confusions` and `skipped_lines`. Rates are fractions.
    `learnt_left_out` and `learnt_scored` count the lines that the model has learnt, and
    `learnt_is_known` is False if it has no full record of those. `uncorrected` counts the lines
    that were read whose truth is only a model's reading.

    Attributes:
        readings: Each scored line's `name`, `truth`, `text` and `errors`.

    Examples:
        >>> lines = jt.ocr.synth(["one line"], "lines", count=2)
        >>> spec = "[1,16,0,1 Mp2,2 S1(1x0)1,3]"
        >>> recognizer = jt.ocr.train(lines, spec=spec, epochs=1, progress=False)
        >>> report = recognizer.test(lines)
        >>> report["lines"], report["words"], report["chars"], report["learnt_left_out"]
        (1, 2, 8, 1)
        >>> report["cer"] == report["errors"] / report["chars"]
        True
        >>> report.readings[0].truth
        'one line'
        >>> list(report.per_line.columns)
        ['name', 'truth', 'text', 'errors', 'loss', 'learnt']
        >>> report.write_per_line("lines.csv")
        >>> report.write_html("report.html")
    """

    def __init__(
        self,
        scores: Mapping[str, Any],
        readings: list[Reading],
        pixels: Pixels,
        per_line: Callable[[], Any],
    ) -> None:
        super().__init__(scores)
        self.readings, self._pixels, self._per_line = readings, pixels, per_line
        self._inputs: list[object] = []  # What the page must not replace.

    def __repr__(self) -> str:
        return "\n\n".join([self._summary(), *map(in_columns, self._tables())])

    @property
    def per_line(self) -> Any:
        """A frame with each line's `name`, `truth`, `text`, `errors` and `loss`, worst first.

        The worst are those whose truth the model finds least likely. It reads the lines again.
        Lines that the model has learnt are listed too, since they may have slips. If there are
        any, a column `learnt` marks them. A report from `score` has no losses, and goes by errors.
        """
        return self._per_line()

    def write_per_line(self, file: PathLike) -> None:
        """Write `per_line` as CSV, TSV, Parquet or `.xlsx`, by the file's name."""
        from jaxtrain._tables import write_table

        check_not_inputs([file], self._inputs)
        write_table(self.per_line, file)

    def write_html(self, file: PathLike, *, worst: int = 50) -> None:
        """Write one page with the scores, and the `worst` lines beside their images."""
        check_not_inputs([file], self._inputs)
        write_whole(local_path(file), self._html(worst))

    def _html(self, worst: int = 50) -> bytes:
        wrong = [index for index, reading in enumerate(self.readings) if reading.errors]
        wrong = sorted(wrong, key=lambda index: -self.readings[index].errors)[:worst]
        shown = zip((self.readings[index] for index in wrong), self._pixels(wrong), strict=True)
        return page(self._summary(), self._tables(), list(shown)).encode(errors="replace")

    def _summary(self) -> str:
        summary = (
            "CER {cer:.2%}: {errors} errors in {chars} characters ({insertions} insertions, "
            "{deletions} deletions, {substitutions} substitutions)\n"
            "WER {wer:.2%} of {words} words\n{lines} lines, and {skipped} skipped"
        )
        if self["learnt_left_out"]:
            summary += "\nLeft out of the scores: {learnt_left_out} lines that the model has learnt"
        if self["learnt_scored"]:
            summary += "\nThe model has learnt {learnt_scored} of these lines, so this flatters it"
        if not self.get("learnt_is_known", True):
            summary += "\nThe model has no full record of its training lines, so some may be scored"
        if self.get("uncorrected"):
            summary += (
                "\nThe truth of {uncorrected} lines is a model's uncorrected reading, so this "
                "measures agreement, not accuracy"
            )
        return summary.format_map(self)

    def _tables(self) -> list[list[Sequence[str]]]:
        tables: list[list[Sequence[str]]] = [
            [("Script", "Characters", "Missed", "Accuracy")]
            + [
                (name, str(x["chars"]), str(x["missed"]), f"{x['accuracy']:.2%}")
                for name, x in self["scripts"].items()
            ],
            [("Count", "Truth", "Read as")]
            + [
                (str(x["count"]), *(describe(x[side]) or "(nothing)" for side in ("truth", "read")))
                for x in self["confusions"]
            ],
            [("Skipped", "Why"), *((x["name"], x["problem"]) for x in self["skipped_lines"])],
        ]
        return [table for table in tables if len(table) > 1]


def make_report(
    listed: list[Reading],
    skipped: Sequence[Skipped],
    pixels: Pixels,
    losses: Losses | None = None,
    is_learnt: Sequence[bool] = (),
    score_learnt: bool = False,
) -> Report:
    """Score the `listed` readings. Those that `is_learnt` flags count only with `score_learnt`."""
    learnt = {index for index, flag in enumerate(is_learnt) if flag}
    left_out = set() if score_learnt else learnt
    places = [index for index in range(len(listed)) if index not in left_out]
    readings = [listed[index] for index in places]

    def scored_pixels(indices: Sequence[int]) -> list[Any]:
        return pixels([places[index] for index in indices])

    def per_line() -> Any:
        import pandas as pd

        frame = pd.DataFrame(listed).assign(loss=losses and losses())
        if learnt:
            frame["learnt"] = list(is_learnt)
        return frame.sort_values(["loss", "errors"], ascending=False, ignore_index=True)

    counts = {"learnt_left_out": len(left_out), "learnt_scored": len(learnt - left_out)}
    return Report(_scores(readings, skipped) | counts, readings, scored_pixels, per_line)


def _scores(readings: Sequence[Reading], skipped: Sequence[Skipped]) -> dict[str, Any]:
    edits: collections.Counter[tuple[str, str]] = collections.Counter()
    for _, truth, text, _ in readings:
        for edit in Levenshtein.editops(truth, text):
            wanted = "" if edit.tag == "insert" else truth[edit.src_pos]
            edits[wanted, "" if edit.tag == "delete" else text[edit.dest_pos]] += 1
    characters = collections.Counter(x for reading in readings for x in reading.truth)
    words = [(reading.truth.split(), reading.text.split()) for reading in readings]
    word_count = sum(len(truth) for truth, _ in words)
    return {
        "cer": edits.total() / max(characters.total(), 1),
        "wer": sum(Levenshtein.distance(*pair) for pair in words) / max(word_count, 1),
        "chars": characters.total(),
        "words": word_count,
        "errors": edits.total(),
        "insertions": sum(count for (truth, _), count in edits.items() if not truth),
        "deletions": sum(count for (_, read), count in edits.items() if not read),
        "substitutions": sum(count for pair, count in edits.items() if all(pair)),
        "lines": len(readings),
        "skipped": len(skipped),
        "scripts": _by_script(characters, edits),
        "confusions": [
            {"truth": truth, "read": read, "count": count}
            for (truth, read), count in edits.most_common(_CONFUSIONS)
        ],
        "skipped_lines": [{"name": line.name, "problem": line.problem} for line in skipped],
    }


def _by_script(
    characters: Mapping[str, int], edits: Mapping[tuple[str, str], int]
) -> dict[str, dict[str, Any]]:
    """Count the true characters of each script, and those that were deleted or replaced."""
    from fontTools.unicodedata import script, script_name

    chars: collections.Counter[str] = collections.Counter()
    missed: collections.Counter[str] = collections.Counter()
    for character, count in characters.items():
        chars[script_name(script(character))] += count
    for (character, _), count in edits.items():
        if character:
            missed[script_name(script(character))] += count
    return {
        name: {"chars": count, "missed": missed[name], "accuracy": 1 - missed[name] / count}
        for name, count in chars.most_common()
    }
