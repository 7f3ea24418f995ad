"""All that is settled before training, and that prediction needs again."""

import dataclasses
from typing import Any

import numpy as np

from jaxtrain._base import InputError
from jaxtrain.forecast import _calendar, _profiles
from jaxtrain.forecast._encoding import Encoding, count_numbers, embedding_shapes, learn_encodings
from jaxtrain.forecast._heads import HEADS, Head, OwnQuantiles
from jaxtrain.forecast._input._options import COVARIATE_ROLES
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._panel import Panel
from jaxtrain.forecast._season import find_season
from jaxtrain.zoo import (
    ForecastSpec,
    RecognizerNet,
    check_network_options,
    find_network,
    identify_network,
    trait,
)

_SHORTEST_CONTEXT = 4
_LONGEST_CYCLE = 10_080  # A window can't hold more, such as a day of seconds, in ordinary memory.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """JSON data, which a run keeps in its configuration."""

    network: dict[str, str]  # The arguments of `find_network`.
    model_options: dict[str, Any]
    head: str
    scaling: str
    horizon: int
    context: int
    lookback: int
    season: int
    calendar: list[str]
    encodings: dict[str, Encoding]
    non_negative: bool
    schema: dict[str, Any]
    found_season: int | None = None  # For the network. Scores still use `season`.
    profile: str | None = None
    exact_zeros: bool = False
    holidays: str | None = None
    # The rest are for a pretrained network.
    levels: list[float] | None = None  # Of its own quantiles.
    together: int = 1
    lora_rank: int | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Recipe":
        return cls(**config["recipe"], schema=config["notes"])

    def as_config(self, options: ForecastOptions) -> dict[str, Any]:
        # How the file was read is only a note, so that the same data saved anew still resumes.
        fields = dict(vars(self))
        return {"notes": fields.pop("schema"), "recipe": fields, "options": options.as_recorded()}

    @property
    def is_pretrained(self) -> bool:
        return self.levels is not None

    @property
    def output_head(self) -> Head:
        return OwnQuantiles(tuple(self.levels)) if self.levels else HEADS[self.head]

    @property
    def spec(self) -> ForecastSpec:
        widths = {
            role: count_numbers(each) + sum(size for _, size in embedding_shapes(each))
            for role, each in self.encodings.items()
        }
        widths["known"] += _profiles.COLUMNS[self.profile]
        if self.is_pretrained:
            widths = {role: len(each) for role, each in self.encodings.items()}
        return ForecastSpec(
            context=self.context,
            horizon=self.horizon,
            season=self.found_season or self.season,
            outputs=len(self.levels) if self.levels else self.output_head.outputs,
            lookback=self.lookback,
            calendar=_calendar.count_features(self.calendar),
            **widths,
        )


def choose_head(options: ForecastOptions) -> str:
    """Return the head's name. Raises for what the network can't do, before any data is read."""
    network = find_network(options.model)
    name = identify_network(options.model)["model"]
    if issubclass(network, RecognizerNet):
        raise InputError(f"{name} reads text lines. Train it with jaxtrain ocr train.")
    check_network_options(network, options.model_options)
    for role in COVARIATE_ROLES:
        if getattr(options, role) and role not in trait(network, "covariates"):
            raise InputError(
                f"The {name} network can't use {role} covariates "
                f"({', '.join(getattr(options, role))}). Leave out --{role}, or use a network "
                "that can: the default, nhits or tide."
            )
    head = options.head or trait(network, "default_head")
    if head not in HEADS:
        raise InputError(f"{name}'s default_head must be one of {', '.join(HEADS)}; got {head!r}.")
    if hasattr(network, "sample") and not HEADS[head].has_samples:
        able = ", ".join(key for key, each in HEADS.items() if each.has_samples)
        raise InputError(f"{name} draws sample paths, so its head must be one of {able}.")
    return head


def make_recipe(panel: Panel, options: ForecastOptions) -> Recipe:
    """Derive what the user left open from the horizon, the season and the training data."""
    network, horizon = find_network(options.model), options.horizon
    season = options.season or panel.clock.season
    finds_season = trait(network, "finds_season") and not options.season
    own_season = find_season(panel, season) if finds_season else season
    reads = trait(network, "covariates")
    calendar = (
        _calendar.useful_cycles(panel, fine="profile" in reads) if "calendar" in reads else []
    )
    has_profile = "profile" in reads and calendar
    # No use in a context that nine series in ten can't fill.
    available = max(int(np.quantile(panel.lengths, 0.9)) - horizon // 2, _SHORTEST_CONTEXT)
    cycle = own_season if own_season <= _LONGEST_CYCLE else 1
    context = min(trait(network, "default_context")(horizon, cycle), available)
    if context < cycle <= panel.lengths.max():
        context = cycle
    return Recipe(
        network=identify_network(options.model),
        model_options=dict(options.model_options),
        head=choose_head(options),
        scaling=options.scaling,
        horizon=horizon,
        context=options.context or context,
        lookback=trait(network, "lookback")(own_season),
        season=season,
        calendar=calendar,
        encodings=learn_encodings(panel),
        non_negative=bool(np.nanmin(panel.values) >= 0),
        schema=panel.schema,
        holidays=options.holidays,
        exact_zeros=trait(network, "exact_zeros"),
        found_season=None if own_season == season else own_season,
        profile=_profiles.useful_profile(panel, horizon) if has_profile else None,
    )
