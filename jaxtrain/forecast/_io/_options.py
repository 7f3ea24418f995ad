"""The options that say how to read series."""

import dataclasses
from collections.abc import Iterable

from jaxtrain._base import InputError
from jaxtrain._tables import NUMBERED
from jaxtrain._text import ENCODING_HELP, check_encoding
from jaxtrain._train import Options, option
from jaxtrain.forecast._series._frequency import Frequency

COVARIATE_ROLES = ("known", "past", "static")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """What is left out is worked out from the data. One name stands for a tuple of one."""

    layout: str | None = option(
        None,
        "long: a row a point. wide: a time column and a column a series. rows: a row a series. "
        "matrix: a column a series, without times.",
        choices=("long", "wide", "rows", "matrix"),
    )
    id: tuple[str, ...] = option((), "A column that tells the series apart.", metavar="COL")
    time: str | None = option(
        None, "The column of dates or whole numbers, or several, as in year+month.", metavar="COL"
    )
    target: tuple[str, ...] = option((), "A column to forecast.", metavar="COL")
    freq: str | None = option(None, "The time step: 15min, h, D, B, W, M, Q, Y...", metavar="F")
    known: tuple[str, ...] = option((), "A covariate that is known in advance.", metavar="COL")
    past: tuple[str, ...] = option((), "A covariate that is known only afterwards.", metavar="COL")
    static: tuple[str, ...] = option((), "A covariate with one value a series.", metavar="COL")
    categorical: tuple[str, ...] = option(
        (), "A covariate whose numbers stand for categories.", metavar="COL"
    )
    duplicates: str | None = option(
        None, "How to combine rows with the same series and time.", choices=("sum", "mean", "last")
    )
    absent: str | None = option(
        None,
        "What a time without a row means: 0, as in a till's export, or a missing value.  "
        "[default: what the data shows]",
        choices=("zero", "missing"),
    )
    gaps: str | None = option(
        None,
        "Refuse a time that is far from all others, as a mistyped year is, or keep it.  "
        "[default: refuse]",
        choices=("refuse", "keep"),
    )
    outliers: str | None = option(
        None,
        "Read outliers as missing, or keep them.  [default: mask]",
        choices=("mask", "keep"),
    )
    decimal: str | None = option(None, "The decimal mark.", choices=(".", ","))
    date_format: str | None = option(
        None,
        "day-first, month-first, or a pattern such as %d/%m/%Y. For numbers: spreadsheet or steps.",
        metavar="FORMAT",
    )
    sheet: str | None = option(None, "The sheet of an Excel file.", metavar="NAME")
    encoding: str | None = option(None, ENCODING_HELP, metavar="NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("id", "target", *COVARIATE_ROLES, "categorical"):
            object.__setattr__(self, name, names_in(getattr(self, name)))
        if self.time is not None:
            object.__setattr__(self, "time", str(self.time))
        if self.freq is not None:
            Frequency.parse(self.freq)
        check_encoding(self.encoding)
        pattern = self.date_format
        if pattern not in (None, "day-first", "month-first", *NUMBERED) and "%" not in str(pattern):
            raise InputError(
                "date_format must be day-first, month-first, spreadsheet, steps, or a pattern such "
                f"as %d/%m/%Y; got {pattern!r}."
            )
        roles = [*self.target, *self.covariates]
        for name in roles:
            if roles.count(name) > 1:
                raise InputError(
                    f"Column {name!r} can have only one of --target, --known, --past and --static."
                )

    @property
    def covariates(self) -> tuple[str, ...]:
        return (*self.known, *self.past, *self.static)


def names_in(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    several = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(dict.fromkeys(str(name) for name in several))
