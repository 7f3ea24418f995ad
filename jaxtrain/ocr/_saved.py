"""Opening a recogniser from a run folder or a kraken model file."""

from jaxtrain._base import MissingFileError, PathLike, local_path
from jaxtrain._model import assign
from jaxtrain._parallel import DeviceChoice
from jaxtrain._run import exists, load_run, run_path
from jaxtrain.ocr._kraken._read import read_model
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._recognizer import Recognizer


def load(model: PathLike, *, devices: DeviceChoice = None) -> Recognizer:
    """Open the best epoch of a run folder, or kraken's `.safetensors` or `.mlmodel` file."""
    path = run_path(model)
    if not exists(path):
        raise MissingFileError(f"{model} does not exist. Give a run folder or a kraken model.")
    if path.is_dir():
        run = load_run(model, kind="ocr")
        recognizer = Recognizer(Recipe.from_config(run.config["task"]), devices=devices)
        run.restore(recognizer.model)
        recognizer.run = run
    else:
        recipe, arrays = read_model(local_path(model))
        recognizer = Recognizer(recipe, devices=devices)
        assign(recognizer.model, arrays, source=str(model))
    return recognizer
