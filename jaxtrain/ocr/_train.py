"""Training a recogniser."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxtrain._base import (
    LOG,
    DivergedError,
    PathLike,
    check_memory,
    check_not_inputs,
    note,
    usable_cores,
)
from jaxtrain._parallel import Devices, mesh_of, on_leader, without_outer_mesh
from jaxtrain._run import TRAINING_TEXT, Learnt, Run, RunFolder, has_blown_up, recording_run
from jaxtrain._train import fit
from jaxtrain.data import as_weights, checksum
from jaxtrain.ocr import _ctc
from jaxtrain.ocr._augmenters import Augmenters
from jaxtrain.ocr._batches import training_batches
from jaxtrain.ocr._design import Design, is_usual_network
from jaxtrain.ocr._ensemble import Ensemble
from jaxtrain.ocr._ground_truth import announce, as_kraken_cuts, fingerprint, gather, labels_of
from jaxtrain.ocr._input._line import Line
from jaxtrain.ocr._learnt import are_learnt, learnt_from
from jaxtrain.ocr._ngrams import packed
from jaxtrain.ocr._options import OcrOptions, ReadOptions
from jaxtrain.ocr._pictures import samples
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._recognizer import Recognizer
from jaxtrain.ocr._resuming import Request, as_paths, include_loaded, member_defaults, with_recorded
from jaxtrain.ocr._splits import Splitter

# The default number of epochs shows the network about this many lines, within these limits.
_LINES_TO_SEE, _LEAST_EPOCHS, _MOST_EPOCHS = 40_000, 10, 60
_FEW_LINES = 1000
_MOST_AUGMENTERS = 32
_ABSURD_LOSS = 1e5  # Pure guesses at the widest line cost under half of this.
_BYTES_A_PIXEL = 8  # In a batch, before any layer has worked on it.
_STEPS_TO_KEEP = 10_000  # A batch grows to fill an accelerator only while a run has this many.


@without_outer_mesh
def train(
    inputs: Any,
    *,
    valid: Any = None,
    workdir: PathLike | None = None,
    weights: Callable[[Any], Any] | None = None,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    **options: Any,
) -> Recognizer:
    """Train a recogniser on transcribed lines, and return it at its best epoch.

    Args:
        inputs: Images beside their transcriptions, ALTO or PAGE files, folders, lists of paths,
            or (image, text) pairs.
        valid: The same, to validate on. They are left out of training, even if `inputs` has them
            too. By default, a seeded share of `inputs` that a loaded model has not learnt.
        workdir: The run folder.
        weights: Gives each training line's weight in the loss, from a frame with its `name` and
            `text`.
        on_epoch: Called with each epoch's record. If it raises `jt.Stop`, training ends as if the
            stopper had ended it.
        **options: The flags of `jaxtrain ocr train`, such as `epochs`, `spec` and `load`.
            With `resume=True` their defaults, and that of `valid`, are the run's own.

    Examples:
        >>> lines = jt.ocr.synth(["one line"], "lines", count=2)
        >>> spec = "[1,16,0,1 Mp2,2 S1(1x0)1,3]"  # Far too small to read well, but quick.
        >>> recognizer = jt.ocr.train(lines, spec=spec, epochs=1, progress=False)
        >>> recognizer.run.best_epoch
        1
    """
    folder = None if workdir is None else RunFolder(workdir)
    request = with_recorded(options | {"valid": valid}, folder)
    keywords = dict(request.keywords)
    valid = keywords.pop("valid")
    chosen = OcrOptions.from_keywords(keywords)
    chosen.check(workdir)
    check_not_inputs([workdir], [chosen.load] if chosen.overwrite else [])
    design = Design(chosen)
    splitter = Splitter(
        chosen.partition, chosen.seed, design.learnt, chosen.allow_learnt, request.held_out
    )
    displayed, held_out, recipe = gather(inputs, valid, design, chosen, splitter)
    polygons = as_kraken_cuts(displayed, recipe.image, chosen.cache)
    job = _Job(design, displayed, polygons, held_out, recipe, as_paths(valid), weights, on_epoch)
    with contextlib.ExitStack() as stack:
        if folder is not None:  # Until the run is known not to have diverged.
            on_leader(lambda: stack.enter_context(folder.claim()))
            # A resume may yet be refused, so it leaves the copy alone.
            if design.loaded is not None and not request.is_resumed:
                include_loaded(design.loaded, folder)
        if chosen.ensemble == 1:
            return _train_one(job, chosen, folder)
        return _train_ensemble(job, splitter, chosen, request, folder)


class _Job(NamedTuple):
    design: Design
    displayed: dict[Line, str]  # The training lines, with the texts that the network learns.
    polygons: dict[Line, Any]  # The pixels of those that are bands, when cut by their polygons.
    held_out: list[Line]
    recipe: Recipe
    valid_paths: list[str] | None
    weights: Callable[[Any], Any] | None
    on_epoch: Callable[[dict[str, Any]], object] | None

    @property
    def texts(self) -> list[str]:
        return [self.recipe.text.clean(line.text or "") for line in self.displayed]

    def recorded(self, options: OcrOptions) -> dict[str, Any]:
        """Return the defaults of a resume. The cache belongs to a machine, not to the run."""
        recorded = dataclasses.replace(options, cache=None).as_recorded()
        return recorded | self.design.as_options(self.recipe) | {"valid": self.valid_paths}


def _train_ensemble(
    job: _Job, splitter: Splitter, options: OcrOptions, request: Request, folder: RunFolder | None
) -> Ensemble:
    """Each member leaves out one fold, and validates on that unless other lines were given.

    The first member chooses the options that were not given, for all of them.
    """
    if job.held_out:  # The folds validate nothing, so they may hold learnt lines.
        splitter = dataclasses.replace(splitter, learnt=Learnt())
    folds, text = splitter.folds(list(job.displayed), options.ensemble), packed(job.texts)
    if folder is not None and not request.is_resumed:
        folder.include(TRAINING_TEXT, text)
    config = {"stopper": None, "task": {"members": len(folds)}}
    members: list[Recognizer] = []
    first: dict[str, Any] = {}
    ways = {"resume": options.resume, "overwrite": options.overwrite}
    with recording_run(folder, "ocr", config, **ways) as finish:
        for index, fold in enumerate(folds):
            note(f"Member {index}, of 0 to {len(folds) - 1}:", options.progress)
            left_out, own_folder = set(fold), folder and folder.member(index)
            displayed = {line: x for line, x in job.displayed.items() if line not in left_out}
            own = job._replace(displayed=displayed, held_out=job.held_out or fold)
            defaults = member_defaults(own_folder, first)
            changes = {name: x for name, x in defaults.items() if name not in request.given}
            changes |= {"seed": options.seed + index, "resume": folder is not None}
            settings = dataclasses.replace(options, overwrite=False, **changes)
            members.append(_train_one(own, settings, own_folder))
            assert members[0].run is not None
            first = members[0].run.config["task"]["options"]
        run = finish([member.run for member in members])
    return Ensemble(members, run, text)


def _train_one(job: _Job, chosen: OcrOptions, folder: RunFolder | None) -> Recognizer:
    design, displayed, polygons, held_out, recipe, _, weights, on_epoch = job
    lines = list(displayed)
    if chosen.progress or chosen.verbose:
        announce(displayed, held_out, recipe, verbose=chosen.verbose)
    recognizer = design.recognizer(recipe, chosen.seed)
    recognizer._learnt = design.learnt | learnt_from(lines)
    recognizer._training_text = packed(job.texts)
    if folder is not None:
        recognizer._learnt.record_in(folder)
        folder.include(TRAINING_TEXT, recognizer._training_text)
    if chosen.allow_learnt:
        _say_if_learnt(held_out, recognizer._learnt)
    chosen = _with_defaults(chosen, recognizer, len(lines), folder)
    if not held_out:
        chosen = dataclasses.replace(chosen, monitor="loss")
    keywords = chosen.fit_keywords()
    config = recipe.to_config() | {
        "validation": fingerprint(held_out, recipe),
        "robust": bool(chosen.robust),
        "options": job.recorded(chosen),
    }
    if design.loaded is not None:
        config["loaded"] = checksum(design.loaded.model.get_parameters(grad_only=False))
    if chosen.freeze_backbone:
        trainable = recognizer.model.get_parameters()
        held = tuple(name for name in design.backbone(recipe) if name in trainable)
        changes: dict[str, Any] = {"hold": held, "hold_steps": chosen.freeze_backbone}
        keywords["optimizer"] = dataclasses.replace(keywords["optimizer"], **changes)

    def evaluate(_: object) -> dict[str, Any]:
        own = held_out  # All processes of a sharded model read each batch together.
        if mesh_of(recognizer.model.get_parameters(grad_only=False)) is None:
            own = held_out[jax.process_index() :: jax.process_count()]
        if not own:
            return {}
        report = recognizer._score(own, ReadOptions())
        rates = {"cer": (report["cer"], report["chars"]), "wer": (report["wer"], report["words"])}
        return rates | samples(own, report.readings)

    assert chosen.batch_size is not None
    check_memory(
        _BYTES_A_PIXEL * chosen.batch_size * max(math.prod(x.pixels.shape) for x in lines),
        f"A batch of {chosen.batch_size:,} lines",
        "Give a smaller --batch-size.",
    )
    # On a CPU, the cores are busy training.
    is_cpu = Devices(chosen.devices).platform == "cpu"
    augmenters = Augmenters(0 if is_cpu else min(usable_cores(), _MOST_AUGMENTERS))
    batches = training_batches(
        [line.pixels for line in lines],
        [labels_of(text, recipe) for text in displayed.values()],
        chosen.batch_size,
        augmenters=augmenters if chosen.augment else None,
        weights=None if weights is None else _weigh(lines, job.texts, weights),
        alternatives=[polygons.get(line, line.pixels) for line in lines] if polygons else (),
    )
    with augmenters:
        recognizer.run = fit(
            recognizer.model,
            _ctc.robust_objective if chosen.robust else _ctc.objective,
            batches,
            evaluate=evaluate,
            on_epoch=on_epoch,
            workdir=folder,
            config=config,
            kind="ocr",
            **keywords,
        )
    _check_sound(recognizer.run, folder)
    return recognizer


def _say_if_learnt(held_out: Sequence[Line], learnt: Learnt) -> None:
    count = sum(are_learnt(held_out, learnt))
    if count:
        message = "The model learns %d of its %d validation lines, so their scores flatter it."
        LOG.warning(message, count, len(held_out))


def _check_sound(run: Run, folder: RunFolder | None) -> None:
    loss = run.history[-1]["loss"] if run.history else 0.0
    if has_blown_up(run.history) or loss > _ABSURD_LOSS:
        if folder is not None:
            on_leader(folder.mark_failed)
        raise DivergedError(f"Training diverged: the loss ended at {loss:.3g}. Give a lower --lr.")


def _weigh(lines: Sequence[Line], texts: Sequence[str], weights: Callable[[Any], Any]) -> Any:
    import pandas as pd

    frame = pd.DataFrame({"name": [line.name for line in lines], "text": texts})
    return as_weights(weights(frame), len(frame), "training lines")


def _with_defaults(
    options: OcrOptions, recognizer: Recognizer, lines: int, folder: RunFolder | None
) -> OcrOptions:
    """A small set is short of steps above all, so it gets small batches."""
    usual: dict[str, Any] = {
        "epochs": min(max(round(_LINES_TO_SEE / lines), _LEAST_EPOCHS), _MOST_EPOCHS),
        "batch_size": 2 if lines < 2000 else 4 if lines < 20_000 else 8,
        "lr": 3e-3,
        "warmup": 100,
    }
    if is_usual_network(recognizer._recipe):
        usual |= {"optimizer": "muon", "robust": True}
        if lines < _FEW_LINES:
            # Such a run often stops while the rate is high, when single epochs are erratic.
            usual["ema"] = 0.99
    if (options.optimizer or usual.get("optimizer")) == "muon":
        # A step of Muon costs half as much as a line, and it makes good use of larger batches.
        usual |= {"batch_size": 2 * usual["batch_size"], "lr": 4e-3}
    usual |= getattr(recognizer.model.module, "train_defaults", {})
    affordable = lines * (options.epochs or usual["epochs"]) // _STEPS_TO_KEEP
    return options.with_defaults_for_devices(usual, folder, affordable=affordable)
