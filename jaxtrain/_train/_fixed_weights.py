"""Whether a resume was given the weights that its run only reads: frozen ones, and a teacher's.

A checkpoint holds those too, and a model that is built anew may have any random values there. So
other values are an error only where they were surely chosen.
"""

import dataclasses

import jax

from jaxtrain._base import LOG, InputError, some
from jaxtrain._model import Arrays, digest_of, frozen_names, is_as_built
from jaxtrain._parallel import is_split, on_leader
from jaxtrain._run import Snapshot
from jaxtrain._train._ensemble import EnsembleStep
from jaxtrain._train._fit_step import FitStep

Digests = dict[str, dict[str, str]]
"""A checksum for each variable of each model. Other models are known by their labels."""

_OWN = "model"  # No label is like this.


def weight_digests(step: FitStep) -> Digests:
    return {
        label: {name: digest_of(array) for name, array in arrays.items()}
        for label, arrays in _weights(step).items()
    }


def check_fixed_weights(
    step: FitStep, snapshot: Snapshot, first: Digests, run: object, *, force: bool
) -> Snapshot:
    """Raise for other weights. With `force`, put them into the snapshot and `first` instead.

    Args:
        first: What `weight_digests` gave as the run began.
    """
    weights = _weights(step)
    _digest_split_arrays(step, snapshot)
    replaced = on_leader(lambda: _replaced(step, snapshot, first))
    for label, names, are_chosen in replaced:
        whose = "the frozen part of the model"
        if label != _OWN:
            whose = f"model {step.objective.pure.others[label].scope_name!r}"
        problem = f"{whose} has other weights than it was trained with ({some(names, 3)})"
        if not are_chosen:
            LOG.warning(
                "In %s, %s. They are taken for random ones, and the checkpoint's replace them.",
                run,
                problem,
            )
            continue
        if not force:
            raise InputError(
                f"{run} can't be resumed, because {problem}. Load the earlier weights, or start "
                "afresh in another folder or with overwrite. To go on with the new ones, use "
                '--force-resume (resume="force").'
            )
        new = {name: weights[label][name] for name in names}
        first[label] = first[label] | {name: digest_of(array) for name, array in new.items()}
        if label == _OWN:
            snapshot = dataclasses.replace(snapshot, latest=snapshot.latest | new)
        else:
            trainer = dict(snapshot.trainer)
            for name, array in new.items():
                key = _saved_name(label, name)
                if isinstance(step, EnsembleStep):  # The format has a copy for each member.
                    array = array[None].repeat(len(trainer[key]), axis=0)
                trainer[key] = array
            snapshot = dataclasses.replace(snapshot, trainer=trainer)
    return snapshot


def _digest_split_arrays(step: FitStep, snapshot: Snapshot) -> None:
    """Take the digests that need all processes. They are kept, so `_replaced` can run in one."""
    frozen = {x: snapshot.latest[x] for x in frozen_names(step.model) if x in snapshot.latest}
    groups = [*_weights(step).values(), frozen]
    if step.objective.pure.others:
        others = {x: y for x, y in snapshot.trainer.items() if x.startswith(".companions")}
        groups += [others, snapshot.latest, snapshot.best]
    for array in filter(is_split, jax.tree.leaves(groups)):
        digest_of(array)


def _replaced(
    step: FitStep, snapshot: Snapshot, first: Digests
) -> list[tuple[str, list[str], bool]]:
    """List each model whose fixed weights differ, their names, and whether they were chosen."""
    weights, found = _weights(step), []
    for label in filter(first.__contains__, weights):
        names = [
            name
            for name in _fixed_names(step, snapshot, label, first[label])
            if name in weights[label] and digest_of(weights[label][name]) != first[label][name]
        ]
        if not names:
            continue
        own = step.model.get_parameters(grad_only=label == _OWN)
        if {digest_of(weights[label][x]) for x in names} <= set(map(digest_of, own.values())):
            continue  # A copy of the model, made anew, such as a target network.
        are_chosen = not all(is_as_built(weights[label][name]) for name in names)
        if label != _OWN:  # In a script with a fixed seed, no teacher is another by chance.
            are_chosen |= _is_the_runs_own(step.model.get_parameters(), snapshot, first[_OWN])
        found.append((label, names, are_chosen))
    return found


def _fixed_names(step: FitStep, snapshot: Snapshot, label: str, first: dict[str, str]) -> list[str]:
    """Return the names of the variables that neither training nor a callback has changed."""
    if label == _OWN:
        saved = [x for x in frozen_names(step.model) if x in snapshot.latest]
        return [name for name in saved if digest_of(snapshot.latest[name]) == first.get(name)]
    for name, digest in first.items():
        array = snapshot.trainer[_saved_name(label, name)]
        if digest_of(array[0] if isinstance(step, EnsembleStep) else array) != digest:
            return []
    return list(first)


def _is_the_runs_own(params: Arrays, snapshot: Snapshot, first: dict[str, str]) -> bool:
    """Whether the parameters are those that the run began with, or those that it has saved."""
    for name, array in params.items():
        saved = (digest_of(x[name]) for x in (snapshot.latest, snapshot.best) if name in x)
        if digest_of(array) != first.get(name) and digest_of(array) not in saved:
            return False
    return True


def _weights(step: FitStep) -> dict[str, Arrays]:
    models = {_OWN: step.model, **step.objective.pure.others}
    return {label: model.get_parameters(grad_only=False) for label, model in models.items()}


def _saved_name(label: str, name: str) -> str:
    return f".companions[{label!r}][{name!r}]"
