"""`jt.forecast.pretrain`, from top to bottom."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxtrain._base import DivergedError, InputError, PathLike, note, plain, writing
from jaxtrain._model import Model
from jaxtrain._parallel import DeviceChoice, is_split, on_leader, whole_array, without_outer_mesh
from jaxtrain._run import (
    CONFIG,
    LEARNT,
    PRETRAINING,
    WEIGHTS,
    Learnt,
    Run,
    RunFolder,
    exists,
    has_blown_up,
    write_file,
)
from jaxtrain._train import Forward, Loss, fit, recorded_options
from jaxtrain.forecast._features._covariates import Columns
from jaxtrain.forecast._io._options import COVARIATE_ROLES
from jaxtrain.forecast._model._batch import Batch, Features
from jaxtrain.forecast._model._building import built
from jaxtrain.forecast._model._config import ForecasterConfig, as_head, describe_head
from jaxtrain.forecast._model._head_check import check_head
from jaxtrain.forecast._model._wrapper import Scaling, Wrapper
from jaxtrain.forecast._pretraining._data_sets import data_sets_in, refuse_covariates
from jaxtrain.forecast._pretraining._options import PretrainOptions
from jaxtrain.forecast._pretraining._windows import Sizes, WindowBatch, Windows, make_windows
from jaxtrain.forecast._series._learnt import CorpusRecord
from jaxtrain.forecast._series._panel import Panel
from jaxtrain.forecast._train._train import check_optimizer
from jaxtrain.zoo import (
    LEVELS,
    Head,
    ModelCard,
    PretrainedNet,
    RecognizerNet,
    check_network_options,
    find_network,
    identify_network,
    model_for,
    networks_in,
    trait,
)

_DEFAULTS = {"batch_size": 128, "lr": 1e-3}
_WARMUP_SHARE, _LONGEST_WARMUP = 0.05, 1000
# In the scale of its history. Clipping a target moves no quantile that lies within this.
_FURTHEST_TARGET = 50.0
_WINDOWS_FOR_ERRORS = 4096
_BYTES_AT_ONCE = 2**24


@without_outer_mesh
def pretrain(
    sources: Any,
    *,
    workdir: PathLike,
    model: Any = None,
    horizon: int | None = None,
    context: int | None = None,
    steps: int | None = None,
    weights: Sequence[float] | None = None,
    head: Any = None,
    optimizer: Any = None,
    evaluate: Callable[[Model], Mapping[str, Any]] | None = None,
    on_step: Callable[..., object] | None = None,
    on_epoch: Callable[..., object] | None = None,
    **options: Any,
) -> Run:
    """Train one network on a mix of data sets. `model=workdir` then uses it on any other.

    Args:
        sources: A data set, or a list of them, as for `windows`.
        workdir: The run folder.
        model: A network's name or class.
        horizon: Steps that it forecasts in one pass, by default 64. It can later be used at any.
        context: Steps of history that it sees, by default 512.
        steps: Batches to train on, by default 10,000.
        weights: How often each data set is drawn from, as for `windows`.
        head: A head's name, or a `jt.zoo.Head`. By default the network's, or else quantiles.
        optimizer: A name, or any Optax optimiser.
        evaluate: Is given the `jt.Model` after each epoch, and returns more `val_` metrics.
            Calling the model with a `WindowBatch` gives the head's parameters on its scale.
        on_step: Called with the metrics of every `on_step_every` steps.
        on_epoch: Called with the record of every `steps_per_epoch` steps. Either of these two may
            raise `jt.Stop`, which ends the run and leaves a model.
        **options: The flags of `jaxtrain forecast pretrain`, such as `lr`, `validation`, `resume`.

    Examples:
        >>> sales = np.tile([10.0, 20.0, 30.0, 40.0], 16)
        >>> sizes = dict(model="dlinear", horizon=8, context=32, steps=5, progress=False)
        >>> run = jt.forecast.pretrain(jt.forecast.synthetic(), workdir="runs/base", **sizes)
        >>> forecaster = jt.forecast.train(sales, horizon=3, model="runs/base", progress=False)
        >>> len(forecaster.predict(sales))
        3
    """
    # 1. Check the options. Nothing is read yet.
    named = {"model": model, "horizon": horizon, "context": context, "steps": steps}
    named |= {"weights": weights, "head": head, "optimizer": optimizer}
    named |= {"evaluate": evaluate, "on_step": on_step, "on_epoch": on_epoch}
    given = options | {name: value for name, value in named.items() if value is not None}
    folder = RunFolder(workdir)
    chosen = _checked_options(given, folder)
    network = find_network(chosen.model)
    config = _config_of(chosen, network)
    card = ModelCard(
        network=network, model_options=config.model_options, spec=config.spec, head=config.head
    )
    card.to_json()  # It raises for what can't be stored.
    build = functools.partial(_Trainee, config, network)
    trainee = Model("pretrained", built(build, chosen.seed, chosen.devices, shard=chosen.shard))

    with contextlib.ExitStack() as stack:
        on_leader(lambda: stack.enter_context(folder.claim()))

        # 2. Read the data sets, and record what they hold.
        batches, learnt = _read(sources, chosen, config)

        # 3. Train.
        head = describe_head(config.head)
        recipe = {"network": config.network, "model_options": config.model_options, "head": head}
        task = {"recipe": recipe, "notes": {"data": batches.data}, "options": chosen.as_recorded()}
        run = fit(
            trainee,
            _objective,
            batches,
            batches.valid,
            workdir=folder,
            config=task,
            kind=PRETRAINING,
            **chosen.fit_keywords(),
        )
        if run.best is None and has_blown_up(run.history):
            on_leader(folder.mark_failed)
            raise DivergedError(
                f"Training diverged: the loss ended at {run.history[-1]['loss']:.3g}. "
                "Give a lower --lr."
            )

        # 4. Write the files that make the folder a model.
        errors = _errors_of(trainee, batches, chosen.devices)
        card = dataclasses.replace(card, data=batches.data, errors=errors)
        content = _weights_file(Model("network", trainee.module.net))
        on_leader(lambda: _write_model(folder, card, content, learnt))
    note(f"To forecast with it, train with --model {workdir}.", chosen.progress)
    return run


class _Trainee(Wrapper):
    """The forecaster's wrapper, for windows that come scaled."""

    def __call__(self, batch: WindowBatch) -> jax.Array:
        return self.parameters(_as_batch(batch))

    def _scaling(self, batch: Batch) -> Scaling:
        ones = jnp.ones((len(batch.history), 1))
        return Scaling(0 * ones, ones)


def _objective(net: _Trainee, batch: WindowBatch) -> Loss:
    return net.loss(_as_batch(batch))


def _as_batch(batch: WindowBatch) -> Batch:
    """The loss is then in each window's own scale, which no wild future can blow up."""
    window, ones = batch.window, jnp.ones(len(batch.future))
    future = jnp.clip(batch.future, -_FURTHEST_TARGET, _FURTHEST_TARGET)
    none = (Columns(x, x.astype(int)) for x in (window.known, window.past, window.static))
    return Batch(
        history=jnp.where(window.observed > 0, window.target, np.nan),
        future=jnp.where(batch.mask > 0, future, np.nan),
        movement=ones,
        zero=window.zero,
        unit=ones,
        std=ones,
        features=Features(window.calendar, *none),
    )


def _checked_options(given: dict[str, Any], folder: RunFolder) -> PretrainOptions:
    """A resume has the run's options, but for those that are given again."""
    check_optimizer(given)
    if given.get("resume") or given.get("force_resume"):
        recorded = recorded_options(folder, PRETRAINING)
        if recorded and "model" not in given:
            task = on_leader(folder.read_info)["config"]["task"]
            recorded["model"] = model_for(task["recipe"]["network"])
        given = recorded | given
    options = PretrainOptions.from_keywords(given)
    if len(networks_in(options.model)) > 1:
        raise InputError("Pretrain one network at a time. Their folders can then be combined.")
    options.check(folder)
    own = trait(find_network(options.model), "train_defaults")
    usual = {name: own.get(name, value) for name, value in _DEFAULTS.items()}
    usual["warmup"] = min(int(_WARMUP_SHARE * options.steps), _LONGEST_WARMUP)
    return options.with_defaults_for_devices(usual, folder, affordable=2**20)


def _config_of(options: PretrainOptions, network: Any) -> ForecasterConfig:
    identity = identify_network(options.model)
    unfit = {
        "reads text lines": issubclass(network, RecognizerNet),
        "is pretrained, and `train --epochs` fine-tunes it": issubclass(network, PretrainedNet),
        "is multivariate, but these windows are of lone series": trait(network, "multivariate"),
        "draws sample paths, but a pretrained network gives quantiles": hasattr(network, "sample"),
    }
    for reason, applies in unfit.items():
        if applies:
            raise InputError(f"{identity['model']} {reason}. Pretrain another --model.")
    check_network_options(network, options.model_options)
    _sizes_of(options, options.context)
    return ForecasterConfig(
        network=identity,
        model_options=dict(options.model_options),
        head=_head_of(options, network),
        scaling="standard",
        horizon=options.horizon,
        context=options.context,
        lookback=trait(network, "lookback")(1),
        season=1,  # The data sets have many.
        encodings={role: {} for role in COVARIATE_ROLES},
        schema={},
    )


def _head_of(options: PretrainOptions, network: Any) -> Head:
    """A head of one value is not a default here, since other data won't calibrate it."""
    head = as_head(options.head or trait(network, "default_head"))
    if not options.head and head.calibration == "residuals":
        head = as_head("quantiles")
    if head.counts:
        raise InputError(
            "A head for counts needs each series' own units, which a pretrained network does not "
            "see. Choose another --head. Series without negative values get no negative forecasts."
        )
    if isinstance(options.head, Head):
        check_head(head)
    return head


def _sizes_of(options: PretrainOptions, history: int) -> Sizes:
    same = ("horizon", "batch_size", "steps_per_epoch", "validation", "shorten")
    return Sizes(context=history, **{name: getattr(options, name) for name in same})


def _read(
    sources: Any, options: PretrainOptions, config: ForecasterConfig
) -> tuple[Windows, Learnt]:
    record = CorpusRecord()

    def recorded(panels: Iterable[Panel]) -> Iterator[Panel]:
        for panel in panels:
            record.add(panel)
            yield panel

    sizes, weights = _sizes_of(options, config.spec.history), plain(options.weights) or None
    data_sets = data_sets_in(sources, options.columns())
    refuse_covariates(data_sets, "a pretrained network is for any data, so it")
    batches = make_windows(data_sets, sizes, weights, options.seed, recorded)
    for each in batches.data:
        size = f"{each['series']:,} series, {each['points']:,} points, " if "points" in each else ""
        note(f"{each['name']}: {size}{each['weight']:.0%} of the windows.", options.progress)
    return batches, record.learnt()


def _errors_of(trainee: Model, batches: Windows, devices: DeviceChoice) -> list[list[float]] | None:
    """For a head of one value, return the quantiles of its errors around it, at each step."""
    if trainee.module.head.calibration != "residuals":
        return None
    endless = itertools.chain.from_iterable(itertools.repeat(batches.valid or batches))
    forward, errors = Forward(trainee, _Trainee.__call__, devices, by_row=True), []
    for batch in itertools.islice(endless, -(-_WINDOWS_FOR_ERRORS // batches.batch_size)):
        (parameters,) = forward([batch], batches.batch_size)
        value, scale = np.moveaxis(parameters, -1, 0)
        errors.append(np.where(batch.mask > 0, (batch.future - value) / scale, np.nan))
    table = [np.zeros(len(LEVELS))]
    for step in np.concatenate(errors).T:
        seen = step[~np.isnan(step)]
        table.append(np.quantile(seen, LEVELS) - np.median(seen) if len(seen) else table[-1])
    return np.round(table[1:], 5).tolist()


def _weights_file(model: Model) -> Any:
    """Return its bytes. A sharded model's are mapped from disk, and all processes must ask.

    Metadata is written in no fixed order, which would give the same weights another checksum.
    """
    arrays = model.get_parameters(grad_only=False)
    if not any(map(is_split, arrays.values())):
        return safetensors.numpy.save({name: np.array(x, order="C") for name, x in arrays.items()})
    with tempfile.TemporaryDirectory() as scratch, writing(scratch):
        tensors: dict[str, np.ndarray] = {}
        for number, (name, array) in enumerate(arrays.items()):
            if is_split(array):
                file = f"{scratch}/{number}"
                whole_array(array).tofile(file)
                tensors[name] = np.memmap(file, array.dtype, "r", shape=array.shape)
            else:
                tensors[name] = np.array(array, order="C")
        safetensors.numpy.save_file(tensors, f"{scratch}/{WEIGHTS}")
        return np.memmap(f"{scratch}/{WEIGHTS}", mode="r").data


def _write_model(folder: RunFolder, card: ModelCard, weights: bytes, learnt: Learnt) -> None:
    config = folder.path / CONFIG
    if all(exists(folder.path / name) for name in (CONFIG, WEIGHTS, LEARNT)):
        found = hashlib.sha256()
        with writing(config), (folder.path / WEIGHTS).open("rb") as file:
            for part in iter(lambda: file.read(_BYTES_AT_ONCE), b""):
                found.update(part)
        if found.digest() == hashlib.sha256(weights).digest():
            return  # It had finished already, and other runs may have its checksum.
    # The config says that the other two belong together, so it goes first and comes last.
    with writing(config):
        config.unlink(missing_ok=True)
    write_file(folder.path / WEIGHTS, weights)
    write_file(folder.path / LEARNT, learnt.as_file())
    write_file(config, card.to_json())
