"""Writing copies of page files, with the text that was read or the places of its words."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtrain._base import InputError, check_not_an_input, local_path, some, write_whole
from jaxtrain.ocr._input._find import Found
from jaxtrain.ocr._input._line import Entry, Line, check_files_were_read
from jaxtrain.ocr._options import WriteOptions
from jaxtrain.ocr._page_editing import with_words
from jaxtrain.ocr._predictions import Prediction
from jaxtrain.ocr._words import Word, respelt, words_of

Results = Sequence[tuple[Line, Prediction]]
_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\s*\S)")  # Any further spaces go with the next word.


class Copies:
    """The page files that some lines are in, and where the copy of each goes."""

    def __init__(self, found: Found, options: WriteOptions, suffix: str = "") -> None:
        self._options = options
        self._entries: dict[Path, list[Entry]] = {file: [] for file in found.pages}
        for entry in dict.fromkeys(line.entry for line in found.lines if line.entry):
            self._entries[entry.file].append(entry)
        if not self._entries:
            check_files_were_read(found.lines)
            raise InputError("--write needs ALTO or PAGE files, and the inputs have none.")
        names = {file: Path(file.name) for file in self._entries}
        if len(set(names.values())) < len(names):  # Then they keep their folders.
            paths = {file: Path(os.path.abspath(file)) for file in names}  # noqa: PTH100
            root = os.path.commonpath([path.parent for path in paths.values()])
            names = {file: path.relative_to(root) for file, path in paths.items()}
        if (folder := local_path(options.write)).is_file():
            raise InputError(f"{options.write} is a file. Give --write a folder.")
        self._targets = {x: folder / y.with_suffix(suffix or y.suffix) for x, y in names.items()}
        inputs = {file for line in found.lines for file in line.read_from}.union(found.xml_files)
        for target in filter(Path.exists, self._targets.values()):
            check_not_an_input(target, inputs)

    def write_read(self, results: Results, *, keep_text: bool, plain_text: bool) -> None:
        """Write what a model read. A line that it could not read stays as it was."""
        texts = {line.entry: line.text or "" for line, _ in results}
        new = [
            (line, read)
            for line, read in results
            if line.entry and not read.problem and not (keep_text and texts[line.entry].strip())
        ]
        if not plain_text:
            return self._write_words({x.entry: words_of(x, read) for x, read in new}, is_new=True)
        texts |= {line.entry: read.text for line, read in new}
        contents = {}
        for file, entries in self._entries.items():
            rows = (texts[x] for x in sorted(entries, key=lambda x: x.rank) if x in texts)
            contents[file] = "".join(f"{row}\n" for row in rows).encode(errors="replace")
        return self._write(contents)

    def write_aligned(self, results: Results) -> None:
        """The words keep their spelling, which the model's Unicode form may not have."""
        words = {}
        for line, aligned in results:
            if line.entry and (found := words_of(line, aligned)):
                words[line.entry] = respelt(found, _BETWEEN_WORDS.split(line.text or ""))
        self._write_words(words, is_new=False)

    def _write_words(self, words: Mapping[Any, Sequence[Word]], *, is_new: bool) -> None:
        contents = {}
        for file, entries in self._entries.items():
            own = {entry.number: words[entry] for entry in entries if entry in words}
            contents[file] = with_words(file, self._options.encoding, own, is_new=is_new)
        self._write(contents)

    def _write(self, contents: Mapping[Path, bytes]) -> None:
        """Someone may have corrected an earlier copy."""
        wanted = {self._targets[file]: content for file, content in contents.items()}
        changed = [x for x, content in wanted.items() if x.is_file() and x.read_bytes() != content]
        if changed and not self._options.overwrite:
            raise InputError(
                f"Other text is already in {some(map(str, changed), 3)}, so nothing was written. "
                "Name another folder, or give --overwrite."
            )
        for target, content in wanted.items():
            write_whole(target, content)
