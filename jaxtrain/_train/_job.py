"""A model, its data and its settings: what a run records of them, and the loop that they make."""

from collections.abc import Mapping
from typing import Any

from jaxtrain._base import is_leader, note, plain
from jaxtrain._model import Model, Network, describe_model
from jaxtrain._parallel import Devices, host_count
from jaxtrain._run import RESERVED, Journal, Ledger, Progress, RunFolder, Snapshot, check_monitor
from jaxtrain._train._diagnosis import write_profile
from jaxtrain._train._evaluation import Evaluator
from jaxtrain._train._feed import Feed
from jaxtrain._train._live_state import LiveState
from jaxtrain._train._loop import Loop
from jaxtrain._train._optimizers import plateau_of, rates_of, scales_of
from jaxtrain._train._phases import Phase, check_ensemble, label_strata, prepare
from jaxtrain._train._referee import Referee
from jaxtrain._train._settings import PRECISIONS, Settings
from jaxtrain._train._start import Info, share_parameters
from jaxtrain._train._step import Objective, Step
from jaxtrain._train._team import Team, members_of
from jaxtrain.data import as_source, checksum


class Job:
    """Making one checks the data, but compiles and writes nothing."""

    def __init__(
        self,
        model: Model,
        train: Any,
        valid: Any,
        settings: Settings,
        devices: Devices,
        folder: RunFolder | None,
    ) -> None:
        self._model, self._settings, self._devices, self._folder = model, settings, devices, folder
        self._feeds = {
            name: Feed(as_source(given, name), name, devices.total, devices.share, parts)
            for name, given, parts in [("train", train, settings.accumulate), ("valid", valid, 1)]
            if given is not None or name == "train"
        }
        self._source, self._members = self._feeds["train"].source, members_of(model)
        self._team = team = model if isinstance(model, Team) else None
        if team:
            check_ensemble(settings.gradient, self._source)
        self._labels = label_strata(self._source, settings.gradient, settings.strata)
        count = len(self._members)
        self._seeds = [(settings.seed + index) % 2**32 for index in range(count)]
        self._epochs = list(team.epochs) if team and team.epochs else [settings.epochs] * count
        self._rates = team.learning_rates if team else None

    def info(self, kind: str, task: Mapping[str, Any] | None) -> Info:
        """Return what run.json holds. A resume compares its `config`."""
        config = self._settings.recorded()
        if self._team:
            config |= {"members": len(self._members), "learning_rates": self._rates}
        if (labels := self._labels) is not None:
            config["gradient"] = self._settings.gradient
            config["strata"] = {"count": labels.max() + 1, "checksum": checksum(labels)}
        if self._folder is not None or host_count() > 1:
            for name, feed in self._feeds.items():
                config[name] = {"steps": feed.source.steps, **feed.source.describe()}
            config["model"] = describe_model(self._members[0])
        lengths = [self._source.steps and self._source.steps * most for most in self._epochs]
        return {
            "kind": kind,
            "status": "finished",
            "devices": self._devices.total,
            "processes": host_count(),
            "schedule_steps": lengths if self._team else lengths[0],
            "config": plain(config | ({"task": task} if task else {})),
        }

    def loop(self, objective: Objective, info: Info, resumed: Snapshot | None) -> Loop:
        """The folder must be claimed. It is written to only once all else has been checked."""
        settings, folder = self._settings, self._folder
        step = Step(
            network=Network(self._members[0]),
            objective=objective,
            optimizer=settings.optimizer,
            devices=self._devices,
            clip_norm=settings.clip_norm,
            dtype=PRECISIONS[settings.precision],
            ema=settings.ema,
            estimator=settings.gradient,
            members=len(self._members) if self._team else 0,
        )
        training, validation = self._phases(step, info["schedule_steps"])
        referee = self._referee(step, resumed)
        ledger, journal = referee.ledger, None
        if resumed is not None:
            place = f"after epoch {ledger.epoch}, step {ledger.step}"
            note(f"Resuming {folder} {place}.", settings.progress)
        if folder and is_leader():
            journal = Journal(folder, info, ledger, "running" if referee.active else "finished")
        if folder and settings.profile:
            write_profile(step, training, referee.state.value, str(folder.tensorboard))
        sweep = training.sweep if settings.full_batch else None
        shown = settings.progress and is_leader()
        return Loop(
            model=self._model,
            train=training,
            settings=settings,
            seeds=self._seeds,
            referee=referee,
            evaluator=Evaluator(self._members, validation, settings.evaluate, sweep),
            journal=journal,
            progress=Progress(shown, max(self._epochs), self._source.steps, ledger.step),
        )

    def _phases(self, step: Step, schedule_steps: Any) -> tuple[Phase, Phase | None]:
        stopper, feeds, validation = self._settings.stopper, self._feeds, None
        rates = rates_of(step.optimizer, schedule_steps, self._rates)
        training, metrics = prepare(
            step, feeds["train"], training=True, labels=self._labels, rates=rates
        )
        if "valid" in feeds:
            validation, more = prepare(step, feeds["valid"], training=False)
            metrics |= {f"val_{name}": value for name, value in more.items()}
        if stopper and self._settings.evaluate is None and stopper.monitor not in RESERVED:
            check_monitor(stopper.monitor, metrics)  # Before any time is spent, or a run replaced.
        return training, validation

    def _referee(self, step: Step, resumed: Snapshot | None) -> Referee:
        optimizer, stopper = step.optimizer, self._settings.stopper
        for model in (self._model, *step.network.companions.values()):
            share_parameters(model)
        scales = scales_of(optimizer, len(self._members), self._rates)
        fresh = Ledger(members=[Ledger() for _ in range(step.members)])
        return Referee(
            ledger=resumed.ledger if resumed else fresh,
            best=resumed.best if resumed else {},
            state=LiveState(step, self._model, self._seeds, scales, resumed),
            stopper=stopper,
            plateau=plateau_of(optimizer, stopper, "val_" * ("valid" in self._feeds) + "loss"),
            plateau_factor=getattr(optimizer, "factor", 1.0),
            max_nonfinite=self._settings.max_nonfinite,
            epochs=self._epochs,
        )
