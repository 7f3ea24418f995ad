"""Applying a function of a model to batches, on all devices and in evaluation mode."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError
from jaxtrain._model import Arrays, Model, devices_for
from jaxtrain._parallel import (
    DeviceChoice,
    by_device,
    by_xla,
    device_index,
    from_all_hosts,
    mesh_of,
    put,
    without_outer_mesh,
)
from jaxtrain._train._calls import deal, one_behind
from jaxtrain._train._objective import Objective, check_model
from jaxtrain._train._row_flow import row_use
from jaxtrain.data import Lazy, checksum


class Forward:
    """Keeps `function(net, batch)` compiled. It returns a pytree of arrays (rows, ...).

    With `by_row`, the caller knows that it treats each row by itself, which is then not checked.
    A sharded model is applied where it is.
    """

    def __init__(
        self,
        model: Model,
        function: Callable,
        devices: DeviceChoice = None,
        *,
        by_row: bool = False,
    ) -> None:
        check_model(model)
        self._model, self._choice, self.objective = model, devices, Objective(model, function)
        self._needs_whole_batch = False if by_row else None  # Or the first batch tells.
        self._make_programs(model)

    def __call__(
        self, batches: Iterable[Any], batch_size: int, model: Model | None = None
    ) -> Iterator[Any]:
        """Yield each batch's result as NumPy arrays, with the model's current parameters.

        Batches are padded to `batch_size` rows, so that short ones need no new compilation.
        Nor does another `model` with the same layers. A function that mixes rows gets no padding.
        """
        return self.of_lazy(((Lazy.of(batch), batch_size) for batch in batches), model, vary=False)

    @without_outer_mesh
    def of_lazy(
        self, batches: Iterable[tuple[Lazy, int]], model: Model | None = None, *, vary: bool = True
    ) -> Iterator[Any]:
        """With `vary`, each batch has random keys of its own."""
        model = model or self._model
        given = model.get_parameters(grad_only=False)
        if mesh_of(given) != self._mesh:  # Training has split the model since, or gathered it.
            self._make_programs(model)
        arrays = self.devices.place(given, copy=False)
        started = (
            self._start(arrays, batch, size, np.uint32(number * vary))
            for number, (batch, size) in enumerate(batches)
        )
        return itertools.starmap(_real_rows, one_behind(started))

    def _make_programs(self, model: Model) -> None:
        self._mesh = mesh_of(model.get_parameters(grad_only=False))
        self.devices = devices = devices_for(model.module, self._choice, all_hosts=False)
        objective = self.objective
        objective.mesh = devices.users_mesh

        def run(arrays: Arrays, rows: tuple[Any, jax.Array], seed: jax.Array) -> Any:
            (batch, real), key = rows, jax.random.fold_in(jax.random.key(seed), device_index())
            result, _ = objective.apply(arrays, {}, batch, real, key, jnp.int32(0), training=False)
            if odd := [x for x in map(jnp.shape, jax.tree.leaves(result)) if x[:1] != real.shape]:
                raise InputError(
                    f"The function must return a value for each of the {len(real)} rows on its "
                    f"first axis; got shape {odd[0]}."
                )
            return result

        def all_rows(arrays: Arrays, rows: Any, seed: jax.Array) -> Any:
            return None, by_xla(run, devices)(arrays, devices.spread(rows), seed)

        def own_rows(*arguments: Any) -> Any:
            return None, by_device(run, devices)(*arguments)

        self._run_whole = devices.jointly(all_rows, in_axes=None, donate=False)
        if not devices.is_sharded:
            self._run = devices.pmap(run, in_axes=(None, 0, None), out_axes=0, donate=False)
        elif devices.users_mesh is None:
            self._run = devices.jointly(own_rows, in_axes=None, donate=False)
        else:
            self._run = self._run_whole

    @without_outer_mesh
    def _start(self, arrays: Arrays, batch: Lazy, size: int, seed: Any) -> tuple[Any, np.ndarray]:
        """Return the result to come, and which of its rows are real."""
        devices = self.devices
        if devices.count > len(devices):
            check_same_batch(batch)
        rows, real = (x[:, 0] for x in deal(batch.rows, max(size, batch.rows), devices.total))
        shares = batch.take(rows)
        if self._needs_whole_batch is None:
            share = jax.tree.map(lambda x: x[0], shares)
            use = row_use(self.objective, share, training=False)
            self._needs_whole_batch = use.needs_whole_batch
        if self._needs_whole_batch:
            whole = jax.tree.map(lambda x: np.asarray(x)[real], (shares, real))
            return self._run_whole(arrays, whole, seed)[1], whole[1]
        if not devices.is_sharded:
            return self._run(arrays, (shares, real), seed), real
        joined = jax.tree.map(lambda x: put(np.concatenate(x), devices.by_rows), (shares, real))
        return self._run(arrays, joined, seed)[1], real.ravel()


def check_same_batch(batch: Lazy) -> None:
    if len(set(from_all_hosts(checksum(batch.take(np.arange(batch.rows)))))) > 1:
        raise InputError(
            "The model is sharded over several processes, so they work on each batch together, "
            "but their batches differ. Give every process all of the data."
        )


def _real_rows(result: Any, real: np.ndarray) -> Any:
    return jax.tree.map(lambda x: np.asarray(x)[real], result)
