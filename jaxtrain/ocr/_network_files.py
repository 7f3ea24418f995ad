"""A run's copy of the files that its network's options name, such as pretrained weights.

A constructor reads them whenever the network is built, and they may be gone or changed by then.
"""

import functools
import io
import operator
import os
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import jax

from jaxtrain._base import LOG, InputError, writing
from jaxtrain._run import Learnt, RunFolder

_MOST_BYTES = 2**30  # Of one file or folder. More is likely to be data.


class NetworkFiles:
    """A zip archive with a folder for each option, which holds what that option named.

    Args:
        archive: Its content.
        source: Names it in messages.
    """

    def __init__(self, archive: bytes, source: object = "The copy of a network's files") -> None:
        self.archive, self._source = archive, source

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self | None:
        """Return a copy of what the options name, or None if they name nothing."""
        paths = _paths_in(options)
        for path in paths.values():
            if not _files_at(path):
                message = "%s is empty or over 1 GiB, so the run keeps no copy, and will need it."
                LOG.warning(message, path)
        return cls(_archive_of(paths)) if paths else None

    def given_to(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the options with the copies' paths, unless the originals are as they were."""
        if _archive_of(_paths_in(options)) == self.archive:
            return options

        def copy_of(place: jax.tree_util.KeyPath, value: Any) -> Any:
            copy = next(Path(self._unpacked.name, _name_of(place)).glob("*"), None)
            if copy is None:
                return value
            return str(copy) if isinstance(value, str) else copy

        return jax.tree.map_with_path(copy_of, dict(options))

    def learnt(self, options: Mapping[str, Any]) -> Learnt:
        """Return what the weights among them have learnt. Only a run's folder has a record."""
        records: list[Learnt] = []
        for path in _paths_in(self.given_to(options)).values():
            if path.is_dir():
                folder = RunFolder(path).usable
                records += map(Learnt.read, folder.members or [folder])
            else:
                records.append(Learnt(is_complete=False))
        return functools.reduce(operator.or_, records, Learnt())

    @functools.cached_property
    def _unpacked(self) -> tempfile.TemporaryDirectory:
        """The folder lasts as long as this object, since a network may keep its files open."""
        folder = tempfile.TemporaryDirectory(prefix="network-files-")
        try:
            with writing(folder.name), zipfile.ZipFile(io.BytesIO(self.archive)) as archive:
                archive.extractall(folder.name)
        except zipfile.BadZipFile as error:
            message = f"{self._source} is damaged ({error}). Restore it from a copy."
            raise InputError(message) from error
        return folder


def _paths_in(options: Mapping[str, Any]) -> dict[str, Path]:
    """A plain word, such as `size="small"`, names no folder but a run's."""
    paths = {}
    for place, value in jax.tree.leaves_with_path(dict(options)):
        if not isinstance(value, str | os.PathLike) or not any(map(str.isalnum, str(value))):
            continue
        # These functions never raise, whatever the text.
        path = os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111
        is_word = isinstance(value, str) and not {".", "/", os.sep} & set(value)
        if os.path.exists(f"{path}/run.json" if is_word else path):  # noqa: PTH110
            paths[_name_of(place)] = Path(path)
    return paths


def _name_of(place: jax.tree_util.KeyPath) -> str:
    return quote(jax.tree_util.keystr(place, simple=True, separator="."), safe="")


def _files_at(path: Path) -> list[Path]:
    """Return the file, or those below the folder, or none if they are too large."""

    def below() -> Iterator[Path]:
        yield path
        yield from path.rglob("*")

    files, size = [], 0
    for file in filter(Path.is_file, below()):
        files.append(file)
        size += file.stat().st_size
        if size > _MOST_BYTES:
            return []
    return sorted(files)


def _archive_of(paths: Mapping[str, Path]) -> bytes:
    """The same files give the same bytes, whatever their dates."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, path in paths.items():
            for file in _files_at(path):
                entry = zipfile.ZipInfo(f"{name}/{file.relative_to(path.parent).as_posix()}")
                archive.writestr(entry, file.read_bytes())
    return content.getvalue()
