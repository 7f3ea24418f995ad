"""Writing copies of page files, with the text that was read or the places of its words."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtrain._base import InputError, check_not_inputs, local_path, some, write_whole
from jaxtrain.ocr._input._find import Found
from jaxtrain.ocr._input._line import Entry, Line, Measured, check_files_were_read
from jaxtrain.ocr._input._xml import version_of
from jaxtrain.ocr._options import ReadOptions, WriteOptions
from jaxtrain.ocr._page_editing import with_words
from jaxtrain.ocr._predictions import Prediction
from jaxtrain.ocr._words import Word, letters_of, split_at_spaces, words_of, words_spelt

Results = Sequence[tuple[Line, Prediction]]


class Copies:
    """The page files that some lines are in, and where the copy of each goes."""

    def __init__(self, found: Found, options: WriteOptions, suffix: str = "") -> None:
        self._options, self._versions = options, found.xml_files
        self._entries: dict[Path, list[Entry]] = {file: [] for file in found.pages}
        for entry in dict.fromkeys(line.entry for line in found.lines if line.entry):
            self._entries[entry.file].append(entry)
        if not self._entries:
            check_files_were_read(found.lines)
            raise InputError("--write needs ALTO or PAGE files, and the inputs have none.")
        if (folder := local_path(options.write)).is_file():
            raise InputError(f"{options.write} is a file. Give --write a folder.")
        self._targets = {x: folder / name for x, name in _names_of(self._entries, suffix).items()}
        inputs = {file for line in found.lines for file in line.read_from}.union(found.xml_files)
        if isinstance(options, ReadOptions):
            inputs.add(options.ngram_text)
        check_not_inputs(self._targets.values(), inputs)

    def write_read(self, results: Results, *, keep_text: bool, plain_text: bool) -> None:
        """Write what a model read. A line that it could not read stays as it was."""
        texts = {line.entry: line.text or "" for line, _ in results}
        new = [
            (line, read)
            for line, read in results
            if isinstance(line, Measured) and line.entry and not (keep_text and line.text.strip())
        ]
        if not plain_text:
            words = {line.entry: words_of(line, read) for line, read in new}
            return self._write_words(words, is_new=True, keep_text=keep_text)
        texts |= {line.entry: read.text for line, read in new}
        contents = {}
        for file, entries in self._entries.items():
            rows = (texts[x] for x in sorted(entries, key=lambda x: x.rank) if x in texts)
            contents[file] = "".join(f"{row}\n" for row in rows).encode(errors="replace")
        return self._write(contents)

    def write_aligned(self, results: Results) -> None:
        """The words keep their spelling, and the file's own stay apart if they spell the line."""
        words = {}
        for line, aligned in results:
            if line.entry is None or not isinstance(line, Measured):
                continue
            texts = line.entry.text.words
            if letters_of("".join(texts)) != letters_of(line.text):
                texts = (line.text,)
            parts = [part for text in texts for part in split_at_spaces(text)]
            if found := words_spelt(line, aligned, parts):
                words[line.entry] = found
        self._write_words(words, is_new=False)

    def _write_words(
        self, words: Mapping[Any, Sequence[Word]], *, is_new: bool, keep_text: bool = False
    ) -> None:
        """Each page is loaded anew for its copy, so that only one tree is in memory at a time."""
        contents = {}
        for file, entries in self._entries.items():
            if version_of(file) != self._versions[file]:  # The words might go into other lines.
                raise InputError(
                    f"{file} has changed since it was read, so nothing was written. Run this again."
                )
            own = {entry.number: words[entry] for entry in entries if entry in words}
            truth_index = entries[0].truth_index if entries else None
            contents[file] = with_words(file, truth_index, own, is_new=is_new, keep_text=keep_text)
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


def _names_of(files: Collection[Path], suffix: str) -> dict[Path, Path]:
    """Return where in the folder each file's copy goes. Files of one name keep their folders."""
    paths = {file: Path(os.path.abspath(file)) for file in files}  # noqa: PTH100
    copies = {file: path.with_suffix(suffix or path.suffix) for file, path in paths.items()}
    # Some file systems don't tell upper from lower case.
    if len({copy.name.casefold() for copy in copies.values()}) == len(copies):
        return {file: Path(copy.name) for file, copy in copies.items()}
    sources: dict[Path, Path] = {}
    for file, copy in copies.items():
        if sources.setdefault(copy, paths[file]) != paths[file]:
            raise InputError(f"{sources[copy]} and {file} would share one copy. Rename one.")
    root = os.path.commonpath([copy.parent for copy in copies.values()])
    return {file: copy.relative_to(root) for file, copy in copies.items()}
