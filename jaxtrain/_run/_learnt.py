"""The data that a run has learnt from, which none of its scores may come from."""

import dataclasses
import gzip
import json
import zlib
from collections.abc import Mapping
from typing import Any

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
        stretches: For series that no id and date identify: by a digest of some consecutive
            values, how many steps were learnt from the last of them on.
        before_validation: The part that the best epoch was trained on, if that is not all.
        pretrained: Like `stretches`, for the many data sets of pretraining. Those may use one id
            for several series, so no id or date counts, even where a series has them.
        orders: For each series of pretraining, how its values rise and fall.
    """

    series: Mapping[str, int] = dataclasses.field(default_factory=dict)
    lines: frozenset[str] = frozenset()
    is_complete: bool = True
    stretches: Mapping[str, int] = dataclasses.field(default_factory=dict)
    before_validation: "Learnt | None" = None
    pretrained: Mapping[str, int] = dataclasses.field(default_factory=dict)
    orders: frozenset[str] = frozenset()

    @property
    def trained(self) -> "Learnt":
        """What the best epoch was trained on, without the data that only chose it."""
        return self.before_validation or self

    def __or__(self, other: "Learnt") -> "Learnt":
        has_parts = self.before_validation or other.before_validation
        return Learnt(
            series=_latest(self.series, other.series),
            lines=self.lines | other.lines,
            is_complete=self.is_complete and other.is_complete,
            stretches=_latest(self.stretches, other.stretches),
            before_validation=self.trained | other.trained if has_parts else None,
            pretrained=_latest(self.pretrained, other.pretrained),
            orders=self.orders | other.orders,
        )

    @classmethod
    def read(cls, folder: RunFolder) -> "Learnt":
        """Return the record of the run in `folder`."""
        path = folder.path / LEARNT
        if not exists(path):
            return cls(is_complete=False)
        try:
            return cls.from_data(json.loads(gzip.decompress(read_file(path))))
        except (ValueError, KeyError, TypeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error

    def record_in(self, folder: RunFolder) -> None:
        """Have this written as the run in `folder` starts, before it has learnt anything."""
        folder.include(LEARNT, self.as_file())

    def as_file(self) -> bytes:
        return gzip.compress(json.dumps(self.as_data()).encode(), 1, mtime=0)

    def as_data(self) -> dict[str, Any]:
        part = self.before_validation and self.before_validation.as_data()
        sets = {"lines": sorted(self.lines), "orders": sorted(self.orders)}
        return vars(self) | sets | {"before_validation": part}

    @classmethod
    def from_data(cls, fields: dict[str, Any]) -> "Learnt":
        part = fields["before_validation"]
        return cls(
            series=fields["series"],
            lines=frozenset(fields["lines"]),
            is_complete=fields["is_complete"],
            stretches=fields["stretches"],
            before_validation=None if part is None else cls.from_data(part),
            pretrained=fields.get("pretrained", {}),
            orders=frozenset(fields.get("orders", ())),
        )


def _latest(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    joined = dict(first)
    for name, time in second.items():
        joined[name] = max(time, joined.get(name, time))
    return joined
