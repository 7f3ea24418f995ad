"""Saying why a step was not finite, from replays of its batch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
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
_MOST_GROWTH = 100  # Of the loss since a skipped step, in a run that is taken to be steady.
_LATER = "What follows is from a replay with the parameters of a later step."
_FOR_AN_EXACT_REPORT = (
    "For an exact report, give jt.fit an on_step callback, or read float(metrics['loss']) after "
    "each step of your own loop."
)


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
    later_losses: Sequence[float] = ()  # Of the steps since, with NaN for those skipped.

    def is_like(self, found: Finding) -> bool:
        """Whether the replay's variables are the step's, or have only trained steadily since.

        The first loss after the step is of its very parameters. Any that have diverged from them
        fail in ways of their own.
        """
        if self.is_exact:
            return True
        losses = np.abs(self.later_losses)
        used = losses[np.isfinite(losses)]
        if not len(used) or not np.isfinite(losses[-1]) or 2 * len(used) < len(losses):
            return False
        return max(used.max(), found.sound_loss) / _MOST_GROWTH <= used[0]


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
        is_like = skip.is_exact or (skip.is_like(found) and failure.site.holder != MODEL)
        if not is_like and not failure.site.is_fixed:
            continue
        failure.refuse_masked_nan()
        differs = np.isfinite(found.loss) != np.isfinite(skip.loss)
        if differs and (np.isfinite(found.loss) or not skip.is_exact):
            continue  # That is not what happened to the step, or not yet.
        rows = failure.rows() if find_rows else None
        rows_text = rows and _rows_text(*rows, found, sizes[:index].sum(), call)
        if skip.is_exact:
            return _join(failure.cause(), rows_text)
        if failure.site.is_fixed:  # The way that it takes from there may depend on the parameters.
            return _join(symptom(skip), _origin(failure.site), rows_text)
        cause = failure.cause().removeprefix(symptom(skip)).strip()
        return _join(symptom(skip), _LATER, cause, rows_text, _FOR_AN_EXACT_REPORT)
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
        masked = self.replay.site(found.masked_tag)
        is_at_weight_0 = np.isfinite(found.loss) and masked and _place(masked) == _place(site)
        if site.name in found.bad_rows:
            is_masked = (
                is_at_weight_0
                or not found.has_weight[found.bad_rows[site.name]].any()
                or (self._try(followed=found.tag).row_tags == CLEAN).all()
            )
            if is_masked and self._try(fill=1).tag == CLEAN:
                raise MaskedNanError(
                    f"{site.name} has NaN or infinite values that are only masked. They still make "
                    "the gradient NaN, so every batch that has one would be skipped. Replace them "
                    "before they are used, as in jnp.where(known, y, 0) or np.nan_to_num(y), and "
                    "keep their weight of 0."
                )
        if masked and is_at_weight_0:
            raise MaskedNanError(
                "The objective's loss is NaN or infinite where its weight is 0. That still makes "
                "the gradient NaN, so every such batch would be skipped. Compute those values "
                f"from harmless inputs, as in jnp.log(jnp.where(known, y, 1)). {_origin(masked)}"
            )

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
        has_bad_loss = np.array([self.replay.site(x) is site for x in found.row_tags])
        suspects = found.bad_rows.get(site.name, self.whole.kept)
        if (suspects & has_bad_loss).any():
            suspects = suspects & has_bad_loss
        rows = np.flatnonzero(suspects)
        if len(rows) == 1 or (site.holder == BATCH and has_bad_loss.any()):
            return rows, True
        # A row can spoil the others' losses, through batch statistics or a contrastive loss. And a
        # convolution gives one tag to all its bad values, whatever their causes.
        is_plain = has_bad_loss.any() and not has_bad_loss.all()
        return self._search(rows) or ((rows, True) if is_plain else None)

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
    is_too_large = np.isfinite(skip.loss) and np.isinf(found.grad_norm) and found.tag == CLEAN
    if is_too_large and skip.is_like(found):
        name = max(found.largest_grads, key=found.largest_grads.__getitem__)
        text = (
            "Its loss and gradient were finite, but the gradient was too large to have a norm: "
            f"that of {name} reached {float(found.largest_grads[name]):.1e}."
        )
        return text if skip.is_exact else _join(_LATER, text, _FOR_AN_EXACT_REPORT)
    if skip.is_exact:
        return f"{symptom(skip)} A replay did not repeat that, so no module is named."
    return (
        f"{symptom(skip)} The parameters have moved on since, and a replay with them can't tell "
        f"why, so no module is named. {_FOR_AN_EXACT_REPORT}"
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
