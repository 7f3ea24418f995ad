"""What a run records of its code, so that a resume can refuse other code.

Callbacks may change the code's settings in mid-run. So a run records the traces of its code as it
`first` was and as it `last` was, and the `edits` that lead from one to the other. A resume makes
those edits again, and must then match the last traces.
"""

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jaxtrain._base import InputError
from jaxtrain._model import Model, frozen_names, has_chosen_mode, set_frozen
from jaxtrain._parallel import is_split
from jaxtrain._sameness import PYTHON, Holder, libraries_fingerprint, own_fingerprint
from jaxtrain._train._fit_step import FitStep
from jaxtrain._train._fixed_weights import weight_digests
from jaxtrain._train._tracing import trace

Traces = dict[str, Any]
"""The digests of a step's traces, and the shapes that they were taken with, as JSON data."""

_FORCE = '--force-resume (resume="force")'
_MOST_ELEMENTS = 2**16  # An edit of a larger array is not recorded.
_IN_PLACE = -1  # Stands for the index of a part, where the holder is an array.
# The settings of JAX that change a trace.
_JAX_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_threefry_partitionable")


class RunCode:
    """The code of a step whose objective has been traced, and which has not been trained yet.

    Attributes:
        weights: The checksums of its models' variables, as the run began.
    """

    def __init__(self, step: FitStep) -> None:
        self._step, self.weights = step, weight_digests(step)
        step.objective.pure.keep_frozen_modes()
        roots, live = step.tracker.roots()
        self._own = own_fingerprint(roots, live=live, stop_at=(Model,))
        self._first = self._traces()
        self._settings = dict(_settings(step.tracker.watch.holders))
        self._at_first = {name: _as_data(*place) for name, place in self._settings.items()}

    def as_data(self) -> dict[str, Any]:
        last, edits = self._traces(), {}
        if last != self._first:
            for name, place in self._settings.items():
                now = _as_data(*place)
                if now is not None and now != self._at_first[name]:
                    edits[name] = [self._at_first[name], now]
        left_training = self._step.objective.pure.left_training or ()
        return {
            "libraries": _libraries(),
            "own": self._own,
            "first": self._first,
            "last": last,
            "edits": edits,
            "weights": self.weights,
            "left_training": [list(path) for path in sorted(left_training, key=str)],
        }

    def resume(
        self,
        saved: dict[str, Any] | None,
        frozen: list[str],
        run: object,
        *,
        force: bool,
        will_train: bool,
    ) -> None:
        """Make again the changes that callbacks made. Raise, with them undone, for other code.

        Args:
            saved: From `as_data`, or None if the run has no record of its code.
            frozen: The names of the variables that were frozen last.
            run: Names the run in messages.
            force: Accept other code.
            will_train: Whether the run has any steps left.
        """
        self.weights = dict((saved or {}).get("weights", {}))
        if saved is None:
            self._freeze(frozen)
            return
        if has_chosen_mode(self._step.model):  # An earlier `fit` has left it in evaluation mode.
            self._step.objective.pure.left_training = set(map(tuple, saved["left_training"]))
            self._step.tracker.trace_again()
            self._first = self._traces()
        began_alike = not self._differences(saved["first"])
        with contextlib.ExitStack() as undo:
            undo.callback(self._freeze, frozen_names(self._step.model))
            self._freeze(frozen)
            if saved["edits"] and self._differences(saved["last"]):
                self._edit_again(saved["edits"], undo)
            differing = " and ".join(self._differences(saved["last"]))
            if not differing and not began_alike:  # As in a notebook, whose values live on.
                self._first, self._own = saved["first"], saved["own"]
                self._at_first |= {name: before for name, (before, _) in saved["edits"].items()}
            elif differing and not force and not began_alike:
                self._refuse_other_code(saved, differing, run)
            elif differing and not force and will_train:
                raise InputError(
                    f"{run} can't be resumed, because its callbacks had changed {differing} in a "
                    "way that a checkpoint can't hold, such as by replacing a function. Make that "
                    f"change again before you resume. To go on without it, use {_FORCE}."
                )
            undo.pop_all()

    def _refuse_other_code(self, saved: dict[str, Any], differing: str, run: object) -> None:
        """Other libraries trace the same code otherwise, so then compare the user's own code."""
        python, _, own = saved["own"].rpartition("-")
        if saved["libraries"] != _libraries() and self._own.endswith(own):
            return
        if python != PYTHON:
            raise InputError(
                f"{run} was trained with another version of Python and of the libraries, so there "
                f"is no telling whether your code is the same. If it is, use {_FORCE}."
            )
        raise InputError(
            f"{run} can't be resumed, because {differing} changed since it was trained: in its "
            "code, or in a value that it reads. Undo the change, or start afresh in another folder "
            f"or with overwrite. To go on from the checkpoint with the new code, use {_FORCE}."
        )

    def _freeze(self, names: list[str]) -> None:
        if names != frozen_names(self._step.model):
            set_frozen(self._step.model, names)
            self._step.tracker.refresh()

    def _edit_again(self, edits: dict[str, Any], undo: contextlib.ExitStack) -> None:
        """A setting that the user has given another value since is left alone."""
        for name, (before, after) in edits.items():
            if name in self._settings and self._at_first[name] == before:
                undo.callback(_set, *self._settings[name], before)
                _set(*self._settings[name], after)
        self._step.tracker.refresh()

    def _traces(self) -> Traces:
        tracker = self._step.tracker
        objective = [
            {"training": training, "shapes": _shapes(found.batch), "digest": found.digest}
            for (training, _), found in tracker.traces.items()
        ]
        return {"objective": objective, "optimizer": tracker.optimizer_digest, **self._layout()}

    def _layout(self) -> dict[str, Any]:
        """Return what a trace shows of the devices, which a resume may change."""
        devices = self._step.devices
        if devices.users_mesh is None:
            return {"devices": devices.total}
        mesh = devices.users_mesh.abstract_mesh
        device = dataclasses.asdict(mesh.abstract_device)
        return {
            "devices": devices.total,
            "mesh": {"axes": [list(axis) for axis in mesh.shape.items()], "device": device},
        }

    def _differences(self, saved: Traces) -> list[str]:
        """Name the parts of the step that compute anything else than in `saved`."""
        differing = []
        layout: dict[str, Any] = {key: saved[key] for key in ("devices", "mesh") if key in saved}
        if any(self._digest_like(x, layout) != x["digest"] for x in saved["objective"]):
            differing.append("the objective or the network")
        if saved["optimizer"] != self._step.tracker.optimizer_digest:
            differing.append("the optimiser or its schedule")
        return differing

    def _digest_like(self, saved: dict[str, Any], layout: dict[str, Any]) -> str | None:
        """Return the digest that the objective has on the saved shapes and devices."""
        step, training = self._step, saved["training"]
        alike = [found for (mode, _), found in step.tracker.traces.items() if mode == training]
        if not alike:  # The run's settings say which modes it has, and they are checked apart.
            return saved["digest"]
        for found in alike:
            if _shapes(found.batch) == saved["shapes"] and layout == self._layout():
                return found.digest
        with contextlib.suppress(Exception):  # An objective that can't take them is another one.
            leaves, tree = jax.tree.flatten(alike[0].batch)
            pairs = zip(saved["shapes"], leaves, strict=True)
            batch = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(x, y.dtype) for x, y in pairs])
            objective = copy.copy(step.objective)
            objective.mesh = _abstract_mesh(**layout["mesh"]) if "mesh" in layout else None
            return trace(objective, batch, layout["devices"], training=training).digest
        return None


def _abstract_mesh(axes: list[list[Any]], device: dict[str, Any]) -> Any:
    names, sizes = zip(*axes, strict=True)
    kinds = (AxisType.Auto,) * len(axes)
    return AbstractMesh(sizes, names, kinds, abstract_device=AbstractDevice(**device))


def _libraries() -> list[Any]:
    settings = [str(getattr(jax.config, name)) for name in _JAX_SETTINGS]
    return [libraries_fingerprint(), jax.default_backend(), *settings]


def _shapes(batch: Any) -> list[list[int]]:
    return [list(leaf.shape) for leaf in jax.tree.leaves(batch)]


def _settings(holders: list[Holder]) -> Iterator[tuple[str, tuple[Holder, int]]]:
    """Give each number, text and small array a name that it also has in another process."""
    counts: collections.Counter[str] = collections.Counter()
    for holder in holders:
        if holder.is_data:
            continue
        if isinstance(holder.value, np.ndarray):
            indices = [_IN_PLACE]
        else:
            indices = list(range(len(holder.keys))) if holder.write else []
        for index in indices:
            if _as_data(holder, index) is not None:
                name = holder.name if index == _IN_PLACE else holder.name_of(index)
                counts[name] += 1
                yield f"{name} #{counts[name]}", (holder, index)


def _as_data(holder: Holder, index: int) -> dict[str, Any] | None:
    """Return a setting as it is now, or None if JSON can't hold it."""
    value = holder.value if index == _IN_PLACE else holder.part_now(index)
    if value is None or type(value) in (bool, int, str):
        return {"kind": "python", "value": value}
    if type(value) is float:
        return {"kind": "float", "value": repr(value)}  # It may not be finite.
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    if not is_array or isinstance(value, jax.core.Tracer) or value.size > _MOST_ELEMENTS:
        return None
    if not (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool):
        return None
    if index != _IN_PLACE and value is holder.parts[index]:
        return {"kind": "untouched"}  # Any edit of a NumPy array is in its own holder.
    if is_split(value) and not value.is_fully_addressable:  # Other processes have parts of it.
        return None
    array = np.asarray(value)
    return {
        "kind": "jax" if isinstance(value, jax.Array) else "numpy",
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "value": array.tobytes().hex(),
    }


def _set(holder: Holder, index: int, data: dict[str, Any]) -> None:
    value = data.get("value")
    if data["kind"] == "untouched":
        value = holder.parts[index]
    elif data["kind"] == "float":
        value = float(data["value"])
    elif data["kind"] in ("numpy", "jax"):
        elements = np.frombuffer(bytearray.fromhex(data["value"]), jnp.dtype(data["dtype"]))
        value = elements.reshape(data["shape"])[()]
    if data["kind"] == "jax":
        value = jnp.asarray(value)
    if index == _IN_PLACE:
        holder.value[...] = value
    elif holder.write is not None:
        holder.write(holder.keys[index], value)
