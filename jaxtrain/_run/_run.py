"""The result of training, and reading one back from its folder."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtrain._base import LOG, InputError, MissingFileError, PathLike, check_choice, saved, some
from jaxtrain._model import (
    Arrays,
    Model,
    as_left_out,
    assign,
    count_load,
    mismatches,
    rescaled_for,
    under,
)
from jaxtrain._run._curves import draw_curves
from jaxtrain._run._folder import RunFolder
from jaxtrain._run._history import Progress, Record
from jaxtrain._run._orbax import Stored
from jaxtrain._run._reading import OnDisk, load, load_all, open_checkpoint, read_latest
from jaxtrain._run._series import numbers_in
from jaxtrain._run._storage import exists
from jaxtrain._run._team import Team
from jaxtrain._run._writer import LEFT_OUT, Snapshot

_MOST_BYTES_AT_ONCE = 2**25  # Of a sharded run's variables, on the host. One array may be more.


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Run:
    """What `fit` returns and `load_run` reads.

    Attributes:
        history: One dict an evaluation, with `epoch`, `step`, `loss`, `val_loss` and so on.
        best: The record that the stopper chose. None without a stopper.
        stopped_early: Whether the stopper ended the run.
        status: `running`, `finished`, `interrupted` or `failed`.
        kind: `forecast`, `ocr`, or `custom` for your own objective.
        config: The recorded configuration.
        workdir: The run folder, if there is one.
        members: Each member's own run, in an ensemble or a combination. If it diverged, it has
            `failed`.

    Examples:
        >>> model = jt.Model("q", nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
        >>> objective = lambda net, x: jt.Loss(net(x) ** 2)
        >>> stopper = jt.EarlyStopping("loss")
        >>> run = jt.fit(model, objective, [np.ones((4, 3))], epochs=3, stopper=stopper)
        >>> run.best_epoch, [record["epoch"] for record in run.history]
        (3, [1, 2, 3])
        >>> run.restore(model, "latest")
    """

    history: list[Record]
    best: Record | None
    stopped_early: bool
    status: str
    kind: str
    config: dict[str, Any]
    workdir: Path | None
    members: list["Run"]
    _variables: dict[str, Arrays]
    _member: int | None = None
    _left_out: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def best_epoch(self) -> int | None:
        """The stopper's best epoch, counting from 1. With `evaluate_first`, it may be 0."""
        return None if self.best is None else self.best["epoch"]

    @property
    def best_value(self) -> float | None:
        """The monitored metric at the best epoch."""
        return None if self.best is None else self.best[self.config["stopper"]["monitor"]]

    @property
    def skipped_steps(self) -> int:
        """Updates that were skipped because the loss or gradient was not finite."""
        return sum(x.history[-1]["skipped_steps"] for x in self.members or [self] if x.history)

    def restore(self, model: Model, epoch: int | str = "best") -> None:
        """Load parameters and statistics into `model`. A sharded one stays so.

        Args:
            model: A model with the same layers as the one that was trained.
            epoch: `"best"` (the latest if there is no best), `"latest"`, or a kept epoch.
        """
        checksums = self._left_out
        if isinstance(epoch, str):
            check_choice("epoch", epoch, ("best", "latest"))
            arrays = self._variables.get("latest", {}) | self._variables.get(epoch, {})
            if not arrays:
                raise MissingFileError(
                    f"{self.workdir} has no checkpoint yet. Wait for its first epoch, or resume it."
                )
        elif self.workdir is None:
            raise InputError("Only a run with a workdir and keep_every keeps numbered epochs.")
        else:
            arrays, checksums = _read_epoch(RunFolder(self.workdir), epoch)
        if self._member is not None:
            arrays, checksums = under(self._member, arrays), under(self._member, checksums)
        source = str(self.workdir or "The run")
        missing = {name: digest for name, digest in checksums.items() if name not in arrays}
        left_out = as_left_out(model, missing, source)
        own = model.get_parameters(grad_only=False)
        if not mismatches(own, arrays | left_out):  # Otherwise `assign` lists them.
            settings = self.config.get("model", {}).get("settings", {})
            arrays = rescaled_for(model.module, _loaded_like(own, arrays, source), settings)
        assign(model, arrays | left_out, source=source)
        count_load(model, arrays)

    def plot(self, metrics: str | Sequence[str] = (), *, file: PathLike | None = None) -> Any:
        """Draw the training and validation curves, with the best epoch marked.

        Args:
            metrics: Names in the history. By default, the loss and the monitored metric.
            file: Also save the figure, as PNG, SVG or PDF.

        Returns:
            The Matplotlib figure.
        """
        members = [(run.history, run.best) for run in self.members or [self] if run.history]
        if not members:
            raise InputError(
                f"{self.workdir} has no epoch to draw yet. Wait for one, or resume it."
            )
        monitor = (self.config["stopper"] or {}).get("monitor")
        names = [metrics] if isinstance(metrics, str) else list(metrics)
        return saved(draw_curves(members, names or ["loss", monitor or "loss"], monitor), file)

    def __repr__(self) -> str:
        epochs = self.history[-1]["epoch"] if self.history else 0
        parts = [
            "stopped early" if self.stopped_early else self.status,
            f"{epochs} epoch{'s' * (epochs != 1)}",
        ]
        if self.best is not None:
            monitor = self.config["stopper"]["monitor"]
            parts.append(f"best {monitor} {self.best_value:.4g} at epoch {self.best_epoch}")
        if self.members:
            parts.append(f"{len(self.members)} members")
        if self.workdir is not None:
            parts.append(f"in {self.workdir}")
        return f"Run({', '.join(parts)})"


def make_run(info: dict[str, Any], snapshot: Snapshot | None, folder: RunFolder | None) -> Run:
    def make(progress: Progress, member: int | None) -> Run:
        return Run(
            history=progress.history,
            best=progress.best,
            stopped_early=progress.stopped_early,
            status="failed" if progress.diverged else info["status"],
            kind=info["kind"],
            config=info["config"],
            workdir=folder.shown if folder else None,
            members=[make(own, index) for index, own in enumerate(progress.members)],
            _variables={"best": snapshot.best, "latest": snapshot.latest} if snapshot else {},
            _member=member,
            _left_out=snapshot.left_out if snapshot else {},
        )

    return make(snapshot.progress if snapshot else Progress(), None)


def load_run(workdir: PathLike, *, kind: str | None = None) -> Run:
    """Read a run folder as of its latest checkpoint. The run may still be training.

    Until a run that overwrites another has finished, this gives the other, with a warning.

    Raises:
        FileNotFoundError: There is no run at `workdir`.
        ValueError: `kind` is given, and the run is of another kind.

    Examples:
        >>> model = jt.Model("q", nnx.Linear(3, 1, rngs=nnx.Rngs(0)))
        >>> objective = lambda net, x: jt.Loss(net(x) ** 2)
        >>> _ = jt.fit(model, objective, [np.ones((4, 3))], epochs=2, workdir="runs/q")
        >>> run = jt.load_run("runs/q")
        >>> run.status, len(run.history)
        ('finished', 2)
    """
    folder = RunFolder(workdir)
    if folder.usable is not folder:
        LOG.warning(
            "The latest run in %s has not finished, so the one that it replaces is used.",
            workdir,
        )
        folder = folder.replaced
    info = folder.read_info()
    if kind not in (None, info["kind"]):
        raise InputError(f"{workdir} holds a run of kind {info['kind']!r}, not {kind!r}.")
    stored, _ = read_latest(folder.snapshots, _variables_alone)
    run = make_run(info, Snapshot.of(stored), folder)
    return dataclasses.replace(run, members=run.members or list(map(load_run, folder.members)))


def read_snapshot(folder: RunFolder) -> Snapshot | None:
    """Read all of the latest snapshot to the host."""
    return Snapshot.of(read_latest(folder.snapshots, load_all)[0])


def _variables_alone(stored: Stored) -> Stored:
    """Read a snapshot's variables. A large sharded run's are only checked, and stay on disk."""
    arrays = {x: y for x, y in stored.arrays.items() if not x.startswith("trainer/")}
    parts: list[dict[str, None]] = [{}]
    size = 0
    for name, array in arrays.items():
        if parts[-1] and size + array.nbytes > _MOST_BYTES_AT_ONCE:
            parts.append({})
            size = 0
        parts[-1][name] = None
        size += array.nbytes
    if len(parts) == 1 or not any(isinstance(x, OnDisk) and x.was_split for x in arrays.values()):
        return load_all(stored._replace(arrays=arrays))
    for part in parts:
        load(arrays, part)
    return stored._replace(arrays=arrays)


def _loaded_like(own: Arrays, arrays: Arrays, source: str) -> Arrays:
    """Read any arrays that are still on disk to where a model has its `own`."""
    on_disk = {name: x for name, x in arrays.items() if isinstance(x, OnDisk)}
    if not all(map(exists, {x.step for x in on_disk.values()})):
        raise MissingFileError(
            f"{source} no longer has the checkpoint that load_run found. Call load_run again."
        )
    shardings = {name: own[name].sharding for name in on_disk}
    return arrays | load(on_disk, shardings, Team.holding(shardings.values()))


def _read_epoch(folder: RunFolder, epoch: int) -> tuple[Arrays, dict[str, str]]:
    kept = numbers_in(folder.kept_epochs)
    if epoch not in kept:
        advice = f"It has {some(kept, 20)}." if kept else "Train with keep_every=N to keep epochs."
        raise MissingFileError(f"{folder} does not have epoch {epoch}. {advice}")
    stored = open_checkpoint(folder.kept_epochs / str(epoch))
    return under("latest", stored.arrays), stored.notes.get(LEFT_OUT, {})
