"""`jt.fit_ensemble`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxtrain._base import InputError, InputTypeError, check_count, check_number, check_seed
from jaxtrain._model import Model
from jaxtrain._run import Run
from jaxtrain._train._fit import fit
from jaxtrain._train._step import Objective
from jaxtrain._train._team import Team


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Ensemble:
    """What `fit_ensemble` returns.

    Attributes:
        models: The trained members.
        run: The run as a whole. Its history has the means over the members still training.
    """

    models: list[Model]
    run: Run

    @property
    def runs(self) -> list[Run]:
        """Each member's own history and best epoch."""
        return self.run.members

    def __repr__(self) -> str:
        return f"Ensemble({len(self.models)} of {self.models[0]}, {self.run})"


def fit_ensemble(
    make_model: Callable[[int], Model],
    objective: Objective,
    train: Any,
    valid: Any = None,
    *,
    members: int | None = None,
    learning_rates: Sequence[float] | None = None,
    seed: int = 0,
    **options: Any,
) -> Ensemble:
    """Train several models side by side, in one program. Each trains as `fit` would train it alone.

    Args:
        make_model: `make_model(seed + i)` builds member i, which also trains with that seed.
        members: How many there are. By default, as many as there are learning rates.
        learning_rates: One for each member, in place of the optimiser's.
        **options: As for `fit`. The data must be on the device. `evaluate` sees each member.
    """
    if learning_rates is not None:
        learning_rates = check_learning_rates(learning_rates, members)
    members = len(learning_rates) if members is None and learning_rates else members
    check_count("members", members)
    check_seed(seed)
    assert members is not None
    if isinstance(make_model, Model) or not callable(make_model):
        raise InputTypeError("make_model must be a function that builds a jt.Model from a seed.")
    models = [make_model(seed + index) for index in range(members)]
    if odd := [model for model in models if not isinstance(model, Model)]:
        raise InputTypeError(f"make_model must return a jt.Model; got {type(odd[0]).__name__}.")
    team = Team(models)
    team.learning_rates = learning_rates
    return Ensemble(models, fit(team, objective, train, valid, seed=seed, **options))


def check_learning_rates(rates: Any, members: int | None) -> tuple[float, ...]:
    try:
        rates = tuple(float(rate) for rate in rates)
    except (TypeError, ValueError):
        raise InputTypeError(f"The members' rates must be numbers; got {rates!r:.60}.") from None
    for rate in rates:
        check_number("A member's learning rate", rate, 0)
    if members not in (None, len(rates)):
        raise InputError(f"Give one learning rate for each of {members} members; got {len(rates)}.")
    return rates
