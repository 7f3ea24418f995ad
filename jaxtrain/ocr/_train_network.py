"""Training one network on lines that have been gathered."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxtrain._base import LOG, DivergedError
from jaxtrain._parallel import mesh_of, on_leader
from jaxtrain._run import NETWORK_FILES, TRAINING_TEXT, Learnt, Run, RunFolder, has_blown_up
from jaxtrain._train import fit, own_metrics, with_keyword
from jaxtrain.data import as_weights, checksum
from jaxtrain.ocr._augmenters import Augmenters
from jaxtrain.ocr._defaults import with_defaults
from jaxtrain.ocr._design import Design
from jaxtrain.ocr._ground_truth import announce, fingerprint
from jaxtrain.ocr._input._line import Prepared
from jaxtrain.ocr._learnt import are_learnt, learnt_from
from jaxtrain.ocr._lines import Lines, make_lines
from jaxtrain.ocr._ngrams import packed
from jaxtrain.ocr._objective import has_own, objective, robust_objective
from jaxtrain.ocr._options import OcrOptions, ReadOptions
from jaxtrain.ocr._pictures import samples
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._recognizer import Recognizer
from jaxtrain.optim import holding

_ABSURD_CTC_LOSS = 1e5  # Pure guesses at the widest line cost under half of this.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """What a training is given, besides its options and its folder.

    Attributes:
        displayed: The training lines, with the texts that the network learns.
        polygons: The pixels of those that are bands, when cut by their polygons.
        held_out: The validation lines.
        valid_paths: Where the user said that those are.
        metric_code: The fingerprint of `evaluate`, if one of its metrics is monitored.
    """

    design: Design
    recipe: Recipe
    displayed: dict[Prepared, str]
    polygons: dict[Prepared, Any]
    held_out: list[Prepared]
    valid_paths: list[str] | None
    weights: Callable[[Any], Any] | None
    augmenters: Augmenters
    metric_code: str | None

    @property
    def texts(self) -> list[str]:
        return [self.recipe.text.clean(line.text) for line in self.displayed]


def train_network(job: Job, options: OcrOptions, folder: RunFolder | None) -> Recognizer:
    """Build the network, choose its batches, objective and optimiser, and call `fit`."""
    design, recipe = job.design, job.recipe
    if options.progress or options.verbose:
        announce(job.displayed, job.held_out, recipe, verbose=options.verbose)
    recognizer = design.recognizer(recipe, options.seed)
    recognizer._learnt = design.learnt | learnt_from(job.displayed)
    recognizer._training_text = packed(job.texts)
    if folder is not None:
        folder.include(TRAINING_TEXT, recognizer._training_text)
        if recipe.files is not None:
            folder.include(NETWORK_FILES, recipe.files.archive)
    if options.allow_learnt:
        _say_if_learnt(job.held_out, recognizer._learnt)

    options = with_defaults(options, recognizer, design.loaded, len(job.displayed), folder)
    if not job.held_out:
        options = dataclasses.replace(options, monitor="loss", monitor_mode=None)
    keywords = options.fit_keywords()
    if options.freeze_backbone:
        trainable = recognizer.model.get_parameters()
        held = [name for name in design.backbone(recipe) if name in trainable]
        keywords["optimizer"] = holding(keywords["optimizer"], held, options.freeze_backbone)
    for name in ("on_step", "on_epoch"):
        if (callback := getattr(options, name)) is not None:
            keywords[name] = with_keyword(callback, "recognizer", recognizer)

    recognizer.run = fit(
        recognizer.model,
        robust_objective if options.robust else objective,
        dataclasses.replace(_batches(job, options), learnt=recognizer._learnt),
        evaluate=lambda _: _validate(recognizer, job.held_out, options.evaluate),
        on_step_every=options.on_step_every,
        workdir=folder,
        config=_config(job, options),
        kind="ocr",
        **keywords,
    )
    _check_sound(recognizer.run, type(recognizer.model.module), folder)
    return recognizer


def _batches(job: Job, options: OcrOptions) -> Lines:
    assert options.batch_size is not None
    return make_lines(
        job.displayed,
        codec=job.recipe.codec,
        image=job.recipe.image,
        text=job.recipe.text,
        batch_size=options.batch_size,
        augmenters=job.augmenters if options.augment else None,
        polygons=job.polygons,
        weights=None if job.weights is None else _weigh(job, job.weights),
    )


def _weigh(job: Job, weights: Callable[[Any], Any]) -> Any:
    import pandas as pd

    frame = pd.DataFrame({"name": [line.name for line in job.displayed], "text": job.texts})
    return as_weights(weights(frame), len(frame), "training lines")


def _config(job: Job, options: OcrOptions) -> dict[str, Any]:
    """Return the run's `config.task`. Its `options` are the defaults of a resume."""
    recorded = options.as_recorded() | job.design.as_options(job.recipe)
    config = job.recipe.to_config() | {
        "validation": fingerprint(job.held_out, job.recipe),
        "robust": bool(options.robust),
        "options": recorded | {"valid": job.valid_paths},
    }
    if job.design.loaded is not None:
        config["loaded"] = checksum(job.design.loaded.model.get_parameters(grad_only=False))
    if job.metric_code is not None:  # Another's values could not be compared with the best so far.
        config["code"] = {"evaluate": job.metric_code}
    return config


def _validate(
    recognizer: Recognizer, lines: Sequence[Prepared], evaluate: Callable | None
) -> dict[str, Any]:
    """The processes share the lines out, unless a sharded model or a user's metric needs all."""
    is_sharded = mesh_of(recognizer.model.get_parameters(grad_only=False)) is not None
    if not is_sharded and evaluate is None:
        lines = lines[jax.process_index() :: jax.process_count()]
    if not lines:
        return {}
    report = recognizer._score(lines, ReadOptions())
    scores = {"cer": (report["cer"], report["chars"]), "wer": (report["wer"], report["words"])}
    if evaluate is not None:
        import pandas as pd

        own = with_keyword(evaluate, "recognizer", recognizer)(pd.DataFrame(report.readings))
        scores |= own_metrics(own, taken=scores)
    return samples(lines, report.readings) | scores


def _say_if_learnt(held_out: Sequence[Prepared], learnt: Learnt) -> None:
    count = sum(are_learnt(held_out, learnt))
    if count:
        message = "The model learns %d of its %d validation lines, so their scores flatter it."
        LOG.warning(message, count, len(held_out))


def _check_sound(run: Run, network: type, folder: RunFolder | None) -> None:
    loss = run.history[-1]["loss"] if run.history else 0.0
    if has_blown_up(run.history) or (loss > _ABSURD_CTC_LOSS and not has_own(network, "loss")):
        if folder is not None:
            on_leader(folder.mark_failed)
        raise DivergedError(f"Training diverged: the loss ended at {loss:.3g}. Give a lower --lr.")
