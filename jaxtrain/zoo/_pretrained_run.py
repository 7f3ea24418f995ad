"""A network that `jt.forecast.pretrain` trained, as an ordinary pretrained member of the zoo."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain._base import InputError, MissingFileError, suggest
from jaxtrain._migrations import migrate_parameters
from jaxtrain._model import Model, assign
from jaxtrain._run import CONFIG, LEARNT, PRETRAINING, WEIGHTS, Learnt, RunFolder
from jaxtrain.zoo._forecasting import (
    ForecastSpec,
    Pinned,
    PretrainedNet,
    Scaled,
    Window,
    WithLoss,
    trait,
)
from jaxtrain.zoo._head import Head, Output
from jaxtrain.zoo._heads import LEVELS, Quantiles
from jaxtrain.zoo._hub import ModelFiles, find_model
from jaxtrain.zoo._model_card import ModelCard
from jaxtrain.zoo._unrolling import PATH_LEVELS, paths_from, pooled

_SMALLEST_SCALE = 0.3  # Of a path's window, in the scale of the history that it started from.
_NUDGE = 1e-5


class PretrainedRun(PretrainedNet):
    """Gives a network of one size any history and any horizon, and its head's quantiles.

    Args:
        revision: For a repository on the Hugging Face Hub, a branch, tag or commit.
        checksum: What the files must have. A run records it.

    Attributes:
        pretrained_at: An absolute path, or a repository. `bound_to` sets it.
    """

    pretrained_at: ClassVar[str]
    covariates: ClassVar[tuple[str, ...]] = ()
    train_defaults: ClassVar[Mapping[str, Any]] = {"lr": 2e-4}
    mixes_series = False

    def __init__(
        self, spec: ForecastSpec, *, revision: str = "main", checksum: str = "", rngs: nnx.Rngs
    ) -> None:
        files, card = _opened(self.pretrained_at, revision, checksum)
        self.spec, self.head = card.spec, nnx.static(card.head)
        self.errors = card.errors and tuple(map(tuple, card.errors))
        self.inner = card.network(card.spec, rngs=rngs, **card.model_options)
        with files.tensors(card.network.__name__) as tensors:
            arrays, _ = migrate_parameters(tensors.put_all(), {})
        assign(Model("pretrained", self.inner), arrays, source=str(files.folder / WEIGHTS))
        self.dtype: Any = None  # `fit` sets this for mixed precision.

    @staticmethod
    @functools.cache
    def bound_to(source: str) -> type:
        """Return the network whose weights are in this folder or repository."""
        fields = {"pretrained_at": source, "__module__": __name__}
        return type(PretrainedRun.__name__, (PretrainedRun,), fields)

    @classmethod
    def pin(cls, **options: Any) -> Pinned:
        files, card = _opened(cls.pretrained_at, **options)
        found = {name: x for name, x in files.reference.items() if name != "repository"}
        return Pinned(
            options=found,
            levels=LEVELS,
            context=card.spec.history,
            reach=card.spec.horizon,
            learnt=Learnt.read(RunFolder(files.folder)),
            shortest=_shortest_history(card.network, card.spec),
            scaling="standard",
            non_negative=True,
            code=(card.network, type(card.head)),
        )

    def __call__(self, window: Window, *, together: bool = False) -> jax.Array | WithLoss:
        horizon = window.known.shape[1] - window.target.shape[1]
        history = jnp.where(window.observed > 0, window.target, np.nan)
        first, own_loss = self._one_pass(history, window.zero)
        quantiles = self._unrolled(history, window.zero, first, horizon)[:, :horizon]
        return quantiles if own_loss is None or together else WithLoss(quantiles, own_loss)

    def _unrolled(
        self, history: jax.Array, zero: jax.Array, first: jax.Array, horizon: int
    ) -> jax.Array:
        """Beyond its reach, nine paths go on from the deciles so far, and are pooled."""
        spec, levels = self.spec, np.array(LEVELS)
        passes = -(-horizon // spec.horizon) - 1
        if not passes:
            return first
        history = _last(history, min(history.shape[1] + passes * spec.horizon, spec.history))

        def of_a_path(path: jax.Array) -> jax.Array:
            loc = jnp.nan_to_num(jnp.nanmean(path, 1, keepdims=True))
            scale = jnp.fmax(jnp.nanstd(path, 1, keepdims=True), _SMALLEST_SCALE)
            # Flax lets only a copy change its state within a loop, as a random layer does.
            own = nnx.clone(self)
            quantiles, _ = own._one_pass((path - loc) / scale, (zero - loc[:, 0]) / scale[:, 0])
            return loc[..., None] + scale[..., None] * quantiles

        def go_on(so_far: tuple[jax.Array, jax.Array], _: None) -> tuple[Any, jax.Array]:
            paths = jnp.concatenate([so_far[0], paths_from(so_far[1], levels)], axis=-1)
            paths = paths[..., -history.shape[1] :]
            quantiles = pooled(jax.lax.map(of_a_path, paths), levels)
            return (paths, quantiles), quantiles

        paths = jnp.broadcast_to(history, (len(PATH_LEVELS), *history.shape))
        _, later = jax.lax.scan(go_on, (paths, first), length=passes)
        return jnp.concatenate([first, jax.lax.collapse(later.swapaxes(0, 1), 1, 3)], axis=1)

    def _one_pass(self, history: jax.Array, zero: jax.Array) -> tuple[jax.Array, Any]:
        """Return shape (rows, spec.horizon, levels), and any loss of the network's own."""
        spec, network = self.spec, type(self.inner)
        steps = np.clip(history.shape[1], _shortest_history(network, spec), spec.history)
        history = _last(history, int(steps))
        window = Window.of(jnp.nan_to_num(history), ~jnp.isnan(history), zero, spec.horizon)
        cast = jax.tree.map(lambda x: jnp.asarray(x, self.dtype or jnp.float32), window)
        if trait(network, "exact_target"):
            cast = cast._replace(target=window.target)
        result, own_loss = self.inner(cast), None
        if isinstance(result, WithLoss):
            result, own_loss = result
        if not isinstance(result, Scaled):
            result = Scaled(result, jnp.zeros((zero.shape[0], 1)), jnp.ones((zero.shape[0], 1)))
        outputs, loc, scale = (jnp.asarray(x, jnp.float32) for x in result)
        outputs = outputs.reshape(zero.shape[0], spec.horizon, spec.outputs)
        output = Output(outputs, loc, scale, zero[:, None], jnp.ones_like(zero)[:, None])
        return self._quantiles(self.head.parameters(output)), own_loss

    def _quantiles(self, parameters: jax.Array) -> jax.Array:
        if self.errors:
            return parameters[..., :1] + parameters[..., 1:] * np.array(self.errors, np.float32)
        if type(self.head).quantiles is Quantiles.quantiles:
            return parameters
        return _quantiles_on_the_host(self.head, parameters)


def _opened(
    source: str, revision: str = "main", checksum: str = ""
) -> tuple[ModelFiles, ModelCard]:
    hub = None if Path(source).is_absolute() else source
    place: Any = hub or _finished_folder(Path(source))
    check = functools.partial(ModelCard.read, hub=hub)
    files = find_model(place, revision, checksum, more=(LEARNT,), check=check)
    return files, check(files.folder / CONFIG)


def _finished_folder(path: Path) -> Path:
    if not path.is_dir():
        others = [x.name for x in path.parent.glob("*") if x.is_dir()]
        raise MissingFileError(
            f"There is no folder {path}.{suggest(path.name, others)} Give one that pretraining "
            "wrote. If a run's pretrained model has moved, put it or a link back there."
        )
    folder = RunFolder(path).usable
    if folder.holds_run() and folder.read_info()["kind"] != PRETRAINING:
        raise InputError(
            f"{path} is not a pretrained model, but a run of kind {folder.read_info()['kind']!r}. "
            "To train a forecaster further, give it as --load (load=)."
        )
    if folder.holds_run() and not (folder.path / CONFIG).exists():
        raise InputError(
            f"{path} has not finished pretraining. Wait for it, or repeat its command with "
            "--resume. With no more --steps than it has taken, that ends it now."
        )
    return Path(folder.path)


def _shortest_history(network: type, spec: ForecastSpec) -> int:
    return 1 if trait(network, "any_length") else spec.history


def _last(history: jax.Array, steps: int) -> jax.Array:
    """Return so many of the last steps, with missing ones before the first."""
    lacking = max(steps - history.shape[1], 0)
    return jnp.pad(history, ((0, 0), (lacking, 0)), constant_values=np.nan)[:, -steps:]


def _quantiles_on_the_host(head: Head, parameters: jax.Array) -> jax.Array:
    """`Head.quantiles` is NumPy's, so fine-tuning gets its gradient by finite differences."""
    shape = (*parameters.shape[:-1], len(LEVELS))

    def values(x: np.ndarray) -> np.ndarray:
        return head.quantiles(x, np.array(LEVELS))

    def slopes(x: np.ndarray) -> np.ndarray:
        here = values(x)
        each = [values(x + nudge) - here for nudge in _NUDGE * np.eye(x.shape[-1])]
        return np.stack(each, axis=-1) / _NUDGE

    def on_the_host(function: Any, shape: tuple[int, ...], x: jax.Array) -> jax.Array:
        return jax.pure_callback(
            lambda x: np.asarray(function(np.asarray(x, float)), np.float32),
            jax.ShapeDtypeStruct(shape, jnp.float32),
            x,
            vmap_method="expand_dims",
        )

    @jax.custom_jvp
    def quantiles(x: jax.Array) -> jax.Array:
        return on_the_host(values, shape, x)

    @quantiles.defjvp
    def with_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        jacobian = on_the_host(slopes, (*shape, parameters.shape[-1]), *primals)
        return quantiles(*primals), (jacobian * tangents[0][..., None, :]).sum(-1)

    return quantiles(parameters)
