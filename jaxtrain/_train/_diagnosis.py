"""Saying why a step was not finite, from replays of its batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtrain._base import InputError, some
from jaxtrain._model import Arrays
from jaxtrain._train._calls import Call
from jaxtrain._train._provenance import CLEAN, Site
from jaxtrain._train._replay import BATCH, MODEL, Finding, MicroBatch, Replay, Trial, Variables
from jaxtrain.data import take_rows

_MOST_TRIALS = 24  # In the search for rows.
_LATER = "This is from a replay with the parameters of a later step."


class MaskedNanError(InputError):
    """Zero times NaN is NaN, so a weight of 0 keeps one out of the loss but not of its gradient."""


@dataclasses.dataclass(frozen=True)
class Skip:
    """A step that was not finite."""

    call: Call
    index: int  # Its place in the call.
    member: int | None  # In an ensemble.
    step: int  # The steps before it.
    loss: float
    variables: Variables
    is_exact: bool  # These are the variables that the step had, and not later ones.
    is_still_failing: bool = False  # The last step that they have been through was skipped too.


def diagnose(replay: Replay, skip: Skip, *, find_rows: bool) -> str:
    """Return some sentences on what went bad, and where.

    Raises:
        MaskedNanError: The cause is a NaN that the user believes to be masked.
    """
    call, sizes, largest = skip.call, skip.call.sizes[skip.index], None
    statistics: Arrays = {}
    for index in np.flatnonzero(sizes):
        part = _micro_batch(skip, index, statistics)
        run = functools.partial(replay, skip.variables, call.data, part)
        whole = Trial(np.ones(sizes[index], bool))
        found, statistics = run(whole)
        if largest is None or found.grad_norm > largest.grad_norm:
            largest = found
        if found.tag == CLEAN:
            continue
        failure = _Failure(replay, run, whole, found)
        failure.refuse_masked_nan()
        if np.isfinite(found.loss) and not np.isfinite(skip.loss):
            continue  # That is not what happened to the step, or not yet.
        rows = failure.rows() if find_rows else None
        if skip.is_exact or failure.fits_an_earlier(skip, has_rows=rows is not None):
            return _join(
                failure.cause(),
                rows and _rows_text(*rows, found, sizes[:index].sum(), call),
                not skip.is_exact and _LATER,
            )
    assert largest is not None
    return _without_a_cause(skip, largest)


def _micro_batch(skip: Skip, index: Any, statistics: Arrays) -> MicroBatch:
    member = () if skip.member is None else (skip.member,)
    at = slice(None), skip.index, *member, index
    inputs, weights = jax.tree.map(lambda x: x[at], (skip.call.inputs, skip.call.weights))
    step, number, which = np.array([skip.step, index, skip.member or 0], np.int32)
    return MicroBatch(inputs, weights, step, number, which, statistics)


@dataclasses.dataclass(frozen=True)
class _Failure:
    """A micro-batch that is not finite in its replay."""

    replay: Replay
    run: Callable[[Trial], tuple[Finding, Arrays]]
    whole: Trial
    found: Finding

    @property
    def site(self) -> Site:
        site = self.replay.site(self.found.tag)
        assert site is not None
        return site

    def refuse_masked_nan(self) -> None:
        found, site = self.found, self.site
        if site.name in found.bad_rows:
            one, other = (self._try(fill=x) for x in (1, 0.5))
            has_no_weight = found.has_masked_values[found.bad_rows[site.name]].all()
            is_masked = np.isfinite(found.loss) or has_no_weight or one.loss == other.loss
            if is_masked and one.tag == CLEAN:
                raise MaskedNanError(
                    f"{site.name} has NaN or infinite values that are only masked. They still make "
                    "the gradient NaN, so every batch that has one would be skipped. Replace them "
                    "before they are used, as in jnp.where(known, y, 0) or np.nan_to_num(y), and "
                    "keep their weight of 0."
                )
        masked = self.replay.site(found.masked_tag)
        if np.isfinite(found.loss) and masked and _place(masked) == _place(site):
            raise MaskedNanError(
                "The objective's loss is NaN or infinite where its weight is 0. That still makes "
                "the gradient NaN, so every such batch would be skipped. Compute those values "
                f"from harmless inputs, as in jnp.log(jnp.where(known, y, 1)). {_origin(masked)}"
            )

    def fits_an_earlier(self, skip: Skip, *, has_rows: bool) -> bool:
        """Later parameters may have diverged, and then fail in a way of their own."""
        if np.isfinite(self.found.loss) != np.isfinite(skip.loss) or self.site.holder == MODEL:
            return False
        return has_rows or not skip.is_still_failing

    def cause(self) -> str:
        found, site = self.found, self.site
        if found.loss_tag != CLEAN:
            return f"Its loss was not finite. {_origin(site)}"
        if not (grads := _bad(found.grad_tags)):
            names = some(_bad(found.statistic_tags), 3)
            return f"Its loss was finite, but not the new value of {names}. {_origin(site)}"
        first = self.replay.site(self._try(backward_only=True).tag) or site
        is_from_elsewhere = not site.is_backward and _place(site) != _place(first)
        return _join(
            f"Its loss was finite, but not the gradient of {some(grads, 3)}.",
            f"That first went bad in the backward pass of {_place(first)}.",
            is_from_elsewhere and _origin(site),
        )

    def rows(self) -> tuple[np.ndarray, bool] | None:
        """Return the rows to blame and whether those are all, or None if no rows stand out."""
        found, site = self.found, self.site
        if site.holder == MODEL:
            return None
        has_bad_loss = found.row_tags != CLEAN
        suspects = found.bad_rows.get(site.name, self.whole.kept)
        if (suspects & has_bad_loss).any():
            suspects = suspects & has_bad_loss
        # A row can spoil all the others' losses, through batch statistics or a contrastive loss.
        is_plain = has_bad_loss.any() and not has_bad_loss.all()
        if is_plain or suspects.sum() == 1 or (site.holder == BATCH and has_bad_loss.any()):
            return np.flatnonzero(suspects), True
        return self._search(np.flatnonzero(suspects))

    def _try(self, **changes: Any) -> Finding:
        return self.run(self.whole._replace(**changes))[0]

    def _search(self, suspects: np.ndarray) -> tuple[np.ndarray, bool] | None:
        """Halve the rows, down to those that fail alone as the whole micro-batch does."""
        guilty, waiting = [], np.array_split(suspects, 2)
        has_sound_rows = len(suspects) < len(self.whole.kept)
        for _ in range(_MOST_TRIALS):
            if not waiting:
                break
            rows = waiting.pop(0)
            tag = self._try(kept=np.isin(np.arange(len(self.whole.kept)), rows)).tag
            has_sound_rows |= tag == CLEAN
            if self.replay.site(tag) is not self.site:
                continue
            if len(rows) == 1:
                guilty.append(rows[0])
            else:
                waiting[:0] = np.array_split(rows, 2)
        return (np.array(guilty), not waiting) if guilty and has_sound_rows else None


def _without_a_cause(skip: Skip, found: Finding) -> str:
    """`found` is of the micro-batch with the largest gradient."""
    if np.isfinite(skip.loss) and np.isinf(found.grad_norm) and found.tag == CLEAN:
        name = max(found.largest_grads, key=found.largest_grads.__getitem__)
        return _join(
            "Its loss and gradient were finite, but the gradient was too large to have a norm:",
            f"that of {name} reached {float(found.largest_grads[name]):.1e}.",
            not skip.is_exact and _LATER,
        )
    if skip.is_exact:
        return f"{symptom(skip)} A replay did not repeat that, so no module is named."
    return (
        f"{symptom(skip)} The parameters have moved on since, and a replay with them does not fail "
        "in that way, so no module is named. To have each step checked before the next, give "
        "jt.fit an on_step callback, or read float(metrics['loss']) in your own loop."
    )


def symptom(skip: Skip) -> str:
    """Return what is known without a replay."""
    if np.isfinite(skip.loss):
        return "Its loss was finite, but not its gradient or its new statistics."
    return "Its loss was not finite."


def _origin(site: Site) -> str:
    if site.holder == BATCH:
        field = "" if site.name == BATCH else f", in {site.name}"
        return f"The batch itself holds NaN or infinite values{field}."
    if site.holder == MODEL:
        return f"The variable {site.name} already held NaN or infinite values."
    return f"The first bad value came from `{site.name}` in {_place(site)}."


def _place(site: Site) -> str:
    if site.holder:
        return site.name
    owner = f"module {site.module}" if site.module else "the objective's own arithmetic"
    line = site.line()
    return f"{owner} ({line})" if line else owner


def _rows_text(rows: np.ndarray, are_all: bool, found: Finding, start: int, call: Call) -> str:
    text = f"Rows of the batch: {some(start + rows, 8)}{'' if are_all else ', and perhaps others'}."
    if call.gather is take_rows:
        return f"{text} Rows of the data set: {some(found.indices[rows], 8)}."
    if call.origins is not None:
        return f"{text} Rows of the data set: {some(call.origins[start + rows], 8)}."
    return text


def _bad(tags: dict[str, Any]) -> list[str]:
    return [name for name, tag in tags.items() if tag != CLEAN]


def _join(*sentences: Any) -> str:
    return " ".join(filter(None, sentences))
