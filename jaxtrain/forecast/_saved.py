"""What a forecasting run keeps beside the common files, and opening such a run.

Both additions name the parameters that they were made from. One that a longer or a newer run has
left behind is thus never used.
"""

import json
import logging
from typing import Any

from etils.epath import Path

from jaxtrain._base import InputError, PathLike, writing
from jaxtrain._model import Model
from jaxtrain._parallel import DeviceChoice
from jaxtrain._run import REFIT, RunFolder, load_run, read_file, run_path, write_file
from jaxtrain.data import checksum
from jaxtrain.forecast._calibration import Calibration
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._recipe import Recipe
from jaxtrain.zoo import find_network

KIND = "forecast"
_CALIBRATION = "calibration.json"
_LOG = logging.getLogger("jaxtrain")


def load(workdir: PathLike, *, devices: DeviceChoice = None) -> Forecaster:
    """Open a run that `jt.forecast.train` wrote: its refit if it has one, else its best epoch.

    Args:
        workdir: The run folder.
        devices: The devices to predict on, or how many. By default, all.

    Examples:
        >>> sales = np.tile([10.0, 20.0, 30.0, 40.0], 16)
        >>> options = dict(season=4, model="seasonal-naive", epochs=1, progress=False)
        >>> trained = jt.forecast.train(sales, horizon=4, workdir="runs/sales", **options)
        >>> jt.forecast.load("runs/sales").predict(sales)["forecast"].round().tolist()
        [10.0, 20.0, 30.0, 40.0]
    """
    run = load_run(workdir, kind=KIND)
    recipe = Recipe.from_config(run.config["task"])
    members = run.config.get("members", 1)
    forecaster = Forecaster(
        recipe, find_network(**recipe.network), devices=devices, members=members
    )
    run.restore(forecaster.model)
    forecaster._set_runs(run)
    folder, source = RunFolder(workdir).path, fingerprint(forecaster.model)
    if calibrations := _read_calibrations(folder, source):
        forecaster._predictor.calibrations = calibrations
    elif recipe.output_head.is_point:
        _LOG.warning("%s has not finished training, so its bands are only rough.", workdir)
    if (
        refit_source(folder) == source
        and RunFolder(folder / REFIT).read_info()["status"] == "finished"
    ):
        refit = load_run(folder / REFIT)
        refit.restore(forecaster.model)
        forecaster._set_runs(run, refit)
    return forecaster


def fingerprint(model: Model) -> str:
    return checksum(model.get_parameters(grad_only=False))


def refit_source(folder: Path) -> str | None:
    """Return the fingerprint of the parameters that the folder's refit started from."""
    refit = RunFolder(folder / REFIT)
    return refit.read_info()["config"].get("task", {}).get("source") if refit.holds_run() else None


def finish(workdir: PathLike, source: str, calibrations: list[Any], *, refits: bool) -> None:
    """Store the calibration, and remove a refit that is not to be resumed."""
    folder = run_path(workdir)
    if calibrations[0] is None:
        with writing(folder / _CALIBRATION):
            (folder / _CALIBRATION).unlink(missing_ok=True)
    else:
        each = [vars(calibration) for calibration in calibrations]
        fields = each[0] if len(each) == 1 else {"members": each}
        write_file(folder / _CALIBRATION, json.dumps({"source": source, **fields}).encode())
    if refit_source(folder) not in (None, refits and source):
        RunFolder(folder).refit.remove()


def _read_calibrations(folder: Path, source: str) -> list[Calibration | None]:
    path = folder / _CALIBRATION
    if not path.is_file():
        return []
    try:
        fields = json.loads(read_file(path))
        is_current = fields.pop("source") == source
        return [Calibration(**each) for each in fields.get("members", [fields]) if is_current]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Repeat the training command with --resume to remake it."
        ) from error
