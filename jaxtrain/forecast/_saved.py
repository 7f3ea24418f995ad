"""What a forecasting run keeps beside the common files, and opening such a run.

Both additions name the parameters that they were made from. One that a longer or a newer run has
left behind is thus never used.
"""

import json
import logging
from typing import Any

from etils.epath import Path

from jaxtrain._base import InputError, JaxtrainError, PathLike, writing
from jaxtrain._migrations import migrate_calibration
from jaxtrain._model import Model
from jaxtrain._parallel import DeviceChoice, on_leader
from jaxtrain._run import (
    CALIBRATION,
    REFIT,
    Learnt,
    Run,
    RunFolder,
    exists,
    load_run,
    read_file,
    run_path,
    write_file,
)
from jaxtrain.data import checksum
from jaxtrain.forecast._calibration import Calibration
from jaxtrain.forecast._combination import Combination
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._recipe import Recipe
from jaxtrain.forecast._totals import Errors
from jaxtrain.zoo import find_network

KIND = "forecast"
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
    return _forecaster_of(load_run(workdir, kind=KIND), devices)


def networks_of(folder: RunFolder) -> list[tuple[str, dict[str, Any]]]:
    """Return the folder and the configuration of a run's network, or of each in a combination."""
    info = folder.usable.read_info()
    if info["kind"] != KIND:
        raise InputError(f"{folder} holds a run of kind {info['kind']!r}, not {KIND!r}.")
    if "members" not in info["config"]["task"]:
        return [(str(folder), info["config"])]
    return [(str(x), x.read_info()["config"]) for x in _weighted_members(folder.usable)]


def _weighted_members(folder: RunFolder) -> dict[RunFolder, float]:
    if (weights := folder.read_info().get("weights")) is None:
        raise InputError(f"{folder} has not finished training. Wait for it, or resume it.")
    # A member that diverged has no weight.
    members = {folder.member(int(index)): weight for index, weight in weights.items()}
    if missing := [member for member in members if not member.holds_run()]:
        raise InputError(
            f"{folder} has lost {missing[0]}. Copy the whole folder again, or repeat the training "
            "command with --resume."
        )
    return members


def has_pretrained(workdir: PathLike) -> bool:
    """Whether the run has a pretrained network. Nothing is loaded, and JAX is not started."""
    folder = RunFolder(workdir)
    tasks = (
        x.read_info()["config"].get("task") for x in (folder, *folder.members) if x.holds_run()
    )
    return any(isinstance(task, dict) and task.get("recipe", {}).get("levels") for task in tasks)


def _forecaster_of(run: Run, devices: DeviceChoice) -> Forecaster:
    assert run.workdir is not None
    folder = RunFolder(run.workdir)
    if "members" in run.config["task"]:
        weights, runs = _weighted_members(folder), {str(x.workdir): x for x in run.members}
        members = [_forecaster_of(runs[str(place.shown)], devices) for place in weights]
        forecaster: Forecaster = Combination(members, list(weights.values()), run)
    else:
        forecaster = _network_of(run, run.workdir, devices)
    forecaster._learnt = Learnt.read(folder)
    errors = folder.read_info().get("errors", {})
    if forecaster.refit_run is not None:
        errors = folder.refit.read_info().get("errors", errors)
    forecaster._errors = {kind: Errors(**fields) for kind, fields in errors.items()}
    return forecaster


def store_errors(folder: RunFolder | None, forecaster: Forecaster) -> None:
    if folder is not None:
        errors = {kind: vars(own) for kind, own in forecaster._errors.items()}
        on_leader(lambda: folder.add_info(errors=errors))


def _network_of(run: Run, workdir: PathLike, devices: DeviceChoice) -> Forecaster:
    recipe = Recipe.from_config(run.config["task"])
    members = run.config.get("members", 1)
    forecaster = Forecaster(
        recipe, find_network(**recipe.network), devices=devices, members=members
    )
    forecaster._set_runs(run)
    if "epochs" in run.config:  # Or else it is a pretrained network, as it is.
        run.restore(forecaster.model)
    is_finished = run.status == "finished"
    if not recipe.is_pretrained:
        is_finished &= _use_additions(forecaster, run_path(workdir))
    if not is_finished:
        _LOG.warning(
            "%s has not finished training, so its best epoch so far is used. Wait for it, or "
            "repeat the training command with --resume.",
            workdir,
        )
    return forecaster


def _use_additions(forecaster: Forecaster, folder: Path) -> bool:
    """Give a network its calibration and its refit. Returns False if either is still to come."""
    source = fingerprint(forecaster.model)
    calibrations = _read_calibrations(folder, source)
    if calibrations:
        forecaster._predictor.calibrations = [*calibrations]
    try:
        has_begun_refit = refit_source(folder) == source
        if has_begun_refit:
            _use_refit(forecaster, folder / REFIT)
    except JaxtrainError as error:
        _LOG.warning("The refit can't be used, so the validated model is. %s", error)
        forecaster.run.restore(forecaster.model)
        return True
    options = forecaster.run.config["task"]["options"]
    needs_refit = has_begun_refit or (options.get("refit") and options["quit"] != "fixed")
    if needs_refit and forecaster.refit_run is None:
        return False
    return bool(calibrations) or forecaster._recipe.output_head.has_samples


def _use_refit(forecaster: Forecaster, folder: Path) -> None:
    if (status := RunFolder(folder).read_info()["status"]) == "failed":
        raise InputError(f"{folder} failed or diverged.")
    if status == "finished":
        refit = load_run(folder)
        if len(refit.history) < RunFolder(folder).logged_records():
            raise InputError(f"{folder} has lost its last checkpoint.")
        refit.restore(forecaster.model)
        forecaster._set_runs(forecaster.run, refit)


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
        with writing(folder / CALIBRATION):
            (folder / CALIBRATION).unlink(missing_ok=True)
    else:
        fields = {"source": source, "members": [vars(each) for each in calibrations]}
        write_file(folder / CALIBRATION, json.dumps(fields).encode())
    refit = RunFolder(folder).refit
    try:
        found = refit_source(folder)
        is_stale = found is not None and (
            found != (refits and source) or not load_run(refit).history
        )
    except JaxtrainError:  # It is damaged, and so is made again.
        is_stale = exists(refit.snapshots)
    if is_stale:
        refit.remove()


def _read_calibrations(folder: Path, source: str) -> list[Calibration | None]:
    path = folder / CALIBRATION
    if not path.is_file():
        return []
    try:
        fields = migrate_calibration(json.loads(read_file(path)))
        return [Calibration(**each) for each in fields["members"] if fields["source"] == source]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Repeat the training command with --resume to remake it."
        ) from error
