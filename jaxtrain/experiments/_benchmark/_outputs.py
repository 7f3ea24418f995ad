"""The files that a benchmark writes in its folder, which must never replace a user's."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxtrain._base import OccupiedError, check_not_inputs, some, write_whole, writing
from jaxtrain._migrations import unmarked_tables

# It has an empty file for each content that a benchmark wrote, named by its digest. So two
# benchmarks need no lock, and a kill leaves no table that the next one would take for a user's.
_WRITTEN = ".written"


class Outputs:
    """Writes tables in a benchmark's folder, and replaces only those that a benchmark wrote."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def claim(self, files: Sequence[Path], inputs: Iterable[Path]) -> None:
        """Raise unless all these files may be written. Call this before any work."""
        check_not_inputs(files, inputs)
        if not (self._root / _WRITTEN).exists():
            for file in unmarked_tables(self._root):
                self._note(file.read_bytes())
        self._check(files)
        with writing(self._root):
            (self._root / _WRITTEN).mkdir(parents=True, exist_ok=True)

    def write(self, contents: dict[Path, bytes | None]) -> None:
        """Write each file in one step. None removes it."""
        self._check(list(contents))
        for file, content in contents.items():
            if content is None:
                with writing(file):
                    file.unlink(missing_ok=True)
            else:
                self._note(content)
                write_whole(file, content)

    def _check(self, files: Sequence[Path]) -> None:
        if foreign := [file for file in files if not self._is_free(file)]:
            raise OccupiedError(
                f"The benchmark would replace {some(foreign)}, which it did not write, or which "
                "was edited since. Move that away, or give another --out (workdir=)."
            )

    def _is_free(self, file: Path) -> bool:
        try:
            return self._mark(file.read_bytes()).exists()
        except FileNotFoundError:
            return True
        except OSError:  # Such as a folder of that name.
            return False

    def _note(self, content: bytes) -> None:
        write_whole(self._mark(content), b"")

    def _mark(self, content: bytes) -> Path:
        return self._root / _WRITTEN / hashlib.sha256(content).hexdigest()[:32]
