"""`jt.ocr.train`: check the options, gather the lines, and train one network or several."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from jaxtrain._base import PathLike, check_not_inputs
from jaxtrain._parallel import on_leader, without_outer_mesh
from jaxtrain._run import LOADED, RunFolder
from jaxtrain._sameness import code_of, note_run
from jaxtrain.ocr._augmenters import Augment, Augmenters
from jaxtrain.ocr._defaults import suggest_the_base
from jaxtrain.ocr._design import Design
from jaxtrain.ocr._ground_truth import as_kraken_cuts, gather
from jaxtrain.ocr._options import OcrOptions
from jaxtrain.ocr._packing import to_bytes
from jaxtrain.ocr._recognizer import Recognizer
from jaxtrain.ocr._resuming import as_paths, with_recorded
from jaxtrain.ocr._splits import Splitter
from jaxtrain.ocr._train_ensemble import train_ensemble
from jaxtrain.ocr._train_network import Job, train_network


@without_outer_mesh
def train(
    inputs: Any,
    *,
    valid: Any = None,
    workdir: PathLike | None = None,
    optimizer: Any = None,
    augment: bool | Augment | None = None,
    weights: Callable[[Any], Any] | None = None,
    evaluate: Callable[..., Mapping[str, Any]] | None = None,
    on_step: Callable[..., object] | None = None,
    on_epoch: Callable[..., object] | None = None,
    **options: Any,
) -> Recognizer:
    """Train a recogniser on transcribed lines, and return it at its best epoch.

    Args:
        inputs: Images beside their transcriptions, ALTO or PAGE files, folders, lists of paths,
            or (image, text) pairs.
        valid: The same, to validate on. They are left out of training, even if `inputs` has them
            too. By default, a seeded share of `inputs` that a loaded model has not learnt.
        workdir: The run folder.
        optimizer: A name, or any Optax optimiser. That has its own rate.
        augment: False leaves the training lines as they are. A function `augment(image, rng)` takes
            the place of `distort`, and is given every line in every epoch.
        weights: Gives each training line's weight in the loss, from a frame with its `name` and
            `text`.
        evaluate: Is given the validation lines after each epoch, as a frame with each one's `name`,
            `truth`, `text` and `errors`, and returns a dict of metrics. `monitor="val_NAME"` stops
            on one of them, and `monitor_mode="max"` says that higher is better.
        on_step: Called with the metrics of every `on_step_every` steps.
        on_epoch: Called with each epoch's record. If it raises `jt.Stop`, training ends as if the
            stopper had ended it. Each of these three functions may take a second argument called
            `recognizer`, which is the model as it is now.
        **options: The flags of `jaxtrain ocr train`, such as `epochs`, `spec` and `load`.
            With `resume=True` their defaults, and that of `valid`, are the run's own.

    Examples:
        >>> lines = jt.ocr.synth(["one line"], "lines", count=2)
        >>> spec = "[1,16,0,1 Mp2,2 S1(1x0)1,3]"  # Far too small to read well, but quick.
        >>> recognizer = jt.ocr.train(lines, spec=spec, epochs=1, progress=False)
        >>> recognizer.run.best_epoch
        1
    """
    parts = {"optimizer": optimizer, "augment": augment, "evaluate": evaluate}
    parts |= {"on_step": on_step, "on_epoch": on_epoch}
    given = options | {name: part for name, part in parts.items() if part is not None}
    OcrOptions.check_own_optimizer(given)
    folder = None if workdir is None else RunFolder(workdir)
    request = with_recorded(given | {"valid": valid}, folder)
    keywords = dict(request.keywords)
    valid = keywords.pop("valid")
    chosen = OcrOptions.from_keywords(keywords)
    chosen.check(workdir)
    check_not_inputs([workdir], [chosen.load] if chosen.overwrite else [])
    design = Design(chosen, request if request.is_resumed else None)
    splitter = Splitter(
        chosen.partition, chosen.seed, design.learnt, chosen.allow_learnt, request.held_out
    )
    displayed, held_out, recipe = gather(inputs, valid, design, chosen, splitter)
    with contextlib.ExitStack() as stack:
        metric_code = None
        if chosen.monitors_own_metric:
            code = code_of(evaluate)
            stack.callback(note_run, evaluate, code)
            metric_code = on_leader(lambda: code.fingerprint)
        job = Job(
            design=design,
            recipe=recipe,
            displayed=displayed,
            polygons=as_kraken_cuts(displayed, recipe.image, chosen.cache),
            held_out=held_out,
            valid_paths=as_paths(valid),
            weights=weights,
            augmenters=stack.enter_context(Augmenters.for_devices(chosen.augment, chosen.devices)),
            metric_code=metric_code,
        )
        suggest_the_base(chosen, [line.text for line in displayed])
        if folder is not None:  # Until the run is known not to have diverged.
            on_leader(lambda: stack.enter_context(folder.claim()))
            # The model to start from may be deleted later. A resume may yet be refused, so it
            # leaves the copy alone.
            if design.loaded is not None and not request.is_resumed:
                folder.include(LOADED, to_bytes(design.loaded))
        if chosen.ensemble == 1:
            return train_network(job, chosen, folder)
        return train_ensemble(job, splitter, chosen, request, folder)
