"""The data that a run has learnt from, which none of its scores may come from."""

import dataclasses
import gzip
import json
import zlib
from collections.abc import Mapping

from jaxtrain._base import InputError
from jaxtrain._run._folder import LEARNT, RunFolder
from jaxtrain._run._storage import exists, read_file


@dataclasses.dataclass(frozen=True, repr=False)
class Learnt:
    """What a model's parameters were fitted to. `a | b` is what both have learnt.

    Attributes:
        series: The last time that was learnt of each series, by its id.
        lines: Digests of the text lines.
        is_complete: False if the model, or one that it started from, kept no such record.
    """

    series: Mapping[str, int] = dataclasses.field(default_factory=dict)
    lines: frozenset[str] = frozenset()
    is_complete: bool = True

    def __or__(self, other: "Learnt") -> "Learnt":
        series = dict(self.series)
        for name, time in other.series.items():
            series[name] = max(time, series.get(name, time))
        return Learnt(series, self.lines | other.lines, self.is_complete and other.is_complete)

    @classmethod
    def read(cls, folder: RunFolder) -> "Learnt":
        """Return the record of the run in `folder`."""
        path = folder.path / LEARNT
        if not exists(path):
            return cls(is_complete=False)
        try:
            fields = json.loads(gzip.decompress(read_file(path)))
            return cls(fields["series"], frozenset(fields["lines"]), fields["is_complete"])
        except (ValueError, KeyError, TypeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error

    def record_in(self, folder: RunFolder) -> None:
        """Have this written as the run in `folder` starts, before it has learnt anything."""
        fields = vars(self) | {"series": dict(self.series), "lines": sorted(self.lines)}
        folder.include(LEARNT, gzip.compress(json.dumps(fields).encode(), 1, mtime=0))
