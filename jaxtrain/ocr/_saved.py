"""Opening a recogniser from a run folder, a kraken model file or the package."""

from jaxtrain._base import LOG, MissingFileError, PathLike, local_path
from jaxtrain._model import assign
from jaxtrain._parallel import DeviceChoice, without_outer_mesh
from jaxtrain._run import (
    NETWORK_FILES,
    TRAINING_TEXT,
    Learnt,
    Run,
    RunFolder,
    exists,
    load_run,
    read_file,
    run_path,
)
from jaxtrain.ocr._base_model import NAME, load_base, names_the_base
from jaxtrain.ocr._ensemble import Ensemble
from jaxtrain.ocr._kraken._read import read_model
from jaxtrain.ocr._learnt import learnt_from_texts
from jaxtrain.ocr._network_files import NetworkFiles
from jaxtrain.ocr._ngrams import unpacked
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._recognizer import Recognizer


@without_outer_mesh
def load(model: PathLike, *, devices: DeviceChoice = None, shard: bool = False) -> Recognizer:
    """Open the best epoch of a run folder, or kraken's `.safetensors` or `.mlmodel` file.

    Args:
        model: The folder or the file, or `"handwriting"` for the base model that jaxtrain has.
        devices: The devices to predict on, or how many. By default, all.
        shard: Split the network over them, however it was trained.

    Examples:
        >>> lines = jt.ocr.synth(["one line"], "lines", count=2)
        >>> options = dict(spec="[1,16,0,1 Mp2,2 S1(1x0)1,3]", epochs=1, progress=False)
        >>> trained = jt.ocr.train(lines, workdir="runs/print", **options)
        >>> jt.ocr.load("runs/print").predict(lines) == trained.predict(lines)
        True
    """
    if names_the_base(model):
        return load_base(devices, shard)
    path = run_path(model)
    if not exists(path):
        mend = f"Give a run folder, a kraken model or the name {NAME}."
        raise MissingFileError(f"{model} does not exist. {mend}")
    if path.is_dir():
        run = load_run(model, kind="ocr")
        if "members" in run.config["task"]:
            return _ensemble_of(run, devices, shard)
        recognizer = _recognizer_of(run, devices, shard)
        if run.status != "finished":
            message = "%s has not finished (its status is %s), so this is its best epoch so far."
            LOG.warning(message, model, run.status)
        return recognizer
    recipe, arrays, learnt = read_model(local_path(model))
    recognizer = Recognizer(recipe, devices=devices, shard=shard)
    assign(recognizer.model, arrays, source=str(model))
    recognizer._file, recognizer._learnt = local_path(model).absolute(), learnt
    return recognizer


def _recognizer_of(run: Run, devices: DeviceChoice, shard: bool) -> Recognizer:
    assert run.workdir is not None
    archive = run_path(run.workdir) / NETWORK_FILES
    files = NetworkFiles(read_file(archive), archive) if exists(archive) else None
    recipe = Recipe.from_config(run.config["task"], files)
    recognizer = Recognizer(recipe, devices=devices, shard=shard)
    run.restore(recognizer.model)
    learnt, text = Learnt.read(RunFolder(run.workdir)), _training_text(run)
    if text is not None and not learnt.lines:  # The texts are then the best evidence.
        learnt = learnt_from_texts(unpacked(text))
    recognizer.run, recognizer._learnt, recognizer._training_text = run, learnt, text
    return recognizer


def _training_text(run: Run) -> bytes | None:
    """Read it now, since another run may be in the folder by the time that it is needed."""
    assert run.workdir is not None
    file = run_path(run.workdir) / TRAINING_TEXT
    return read_file(file) if exists(file) else None


def _ensemble_of(run: Run, devices: DeviceChoice, shard: bool) -> Ensemble:
    """The last member to have begun votes only once it has finished, or if it is the only one."""
    wanted = run.config["task"]["members"]
    if not run.members:
        raise MissingFileError(f"{run.workdir} has no member yet. Wait for one, or resume it.")
    ready = run.members if run.members[-1].status == "finished" else run.members[:-1]
    if len(ready) < wanted:
        message = "Only %d of the %d members of %s have finished. Resume it to train the rest."
        LOG.warning(message, len(ready), wanted, run.workdir)
    members = [_recognizer_of(member, devices, shard) for member in ready or run.members[:1]]
    return Ensemble(members, run, _training_text(run))
