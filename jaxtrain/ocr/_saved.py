"""Opening a recogniser from a run folder or a kraken model file."""

from jaxtrain._base import LOG, MissingFileError, PathLike, local_path
from jaxtrain._model import assign
from jaxtrain._parallel import DeviceChoice
from jaxtrain._run import Run, exists, load_run, run_path
from jaxtrain.ocr._ensemble import Ensemble
from jaxtrain.ocr._kraken._read import read_model
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._recognizer import Recognizer


def load(model: PathLike, *, devices: DeviceChoice = None) -> Recognizer:
    """Open the best epoch of a run folder, or kraken's `.safetensors` or `.mlmodel` file.

    Args:
        model: The folder or the file.
        devices: The devices to predict on, or how many. By default, all.

    Examples:
        >>> lines = jt.ocr.synth(["one line"], "lines", count=2)
        >>> options = dict(spec="[1,16,0,1 Mp2,2 S1(1x0)1,3]", epochs=1, progress=False)
        >>> trained = jt.ocr.train(lines, valid=lines, workdir="runs/print", **options)
        >>> jt.ocr.load("runs/print").predict(lines) == trained.predict(lines)
        True
    """
    path = run_path(model)
    if not exists(path):
        raise MissingFileError(f"{model} does not exist. Give a run folder or a kraken model.")
    if path.is_dir():
        run = load_run(model, kind="ocr")
        if "members" in run.config["task"]:
            return _ensemble_of(run, devices)
        return _recognizer_of(run, devices)
    recipe, arrays = read_model(local_path(model))
    recognizer = Recognizer(recipe, devices=devices)
    assign(recognizer.model, arrays, source=str(model))
    recognizer._file = local_path(model).absolute()
    return recognizer


def _recognizer_of(run: Run, devices: DeviceChoice) -> Recognizer:
    recognizer = Recognizer(Recipe.from_config(run.config["task"]), devices=devices)
    run.restore(recognizer.model)
    recognizer.run = run
    return recognizer


def _ensemble_of(run: Run, devices: DeviceChoice) -> Ensemble:
    """The last member to have begun votes only once it has finished, or if it is the only one."""
    wanted = run.config["task"]["members"]
    if not run.members:
        raise MissingFileError(f"{run.workdir} has no member yet. Wait for one, or resume it.")
    ready = run.members if run.members[-1].status == "finished" else run.members[:-1]
    if len(ready) < wanted:
        message = "Only %d of the %d members of %s have finished. Resume it to train the rest."
        LOG.warning(message, len(ready), wanted, run.workdir)
    return Ensemble([_recognizer_of(member, devices) for member in ready or run.members[:1]], run)
