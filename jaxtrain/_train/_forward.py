"""Applying a model to batches in evaluation mode, on all devices."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxtrain._model import Arrays, Model, Network, Pass
from jaxtrain._parallel import AXIS, DeviceChoice, Devices
from jaxtrain._train._feed import deal
from jaxtrain.data import count_rows


class Forward:
    """Compiles `function(net, batch)`, which returns a pytree of arrays with a row an example."""

    def __init__(
        self, model: Model, function: Callable[[Any, Any], Any], devices: DeviceChoice = None
    ) -> None:
        self._model = model
        self.devices = Devices(devices)
        network = Network(model)

        def run(arrays: Arrays, batch: Any, real: jax.Array) -> Any:
            key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index(AXIS))
            return network.apply(function, batch, arrays, {}, Pass(False, key, real))[0]

        self._run = self.devices.pmap(run, in_axes=(None, 0, 0), out_axes=0, donate=False)

    def __call__(
        self, batches: Iterable[Any], batch_size: int, model: Model | None = None
    ) -> Iterator[Any]:
        """Yield each batch's result as NumPy arrays, with the model's current parameters.

        Batches are padded to `batch_size` rows, so that short ones need no new compilation.
        Nor does another `model` with the same layers.
        """
        given = (model or self._model).get_parameters(grad_only=False)
        arrays = self.devices.replicate(given, copy=False)
        running = None
        for batch in batches:
            count = count_rows(batch)
            rows, real = (x[:, 0] for x in deal(count, max(batch_size, count), len(self.devices)))
            dealt = jax.tree.map(lambda x, rows=rows: x[rows], batch)
            # Start this batch before waiting for the last, to keep the devices busy.
            done, running = running, (self._run(arrays, dealt, real), real)
            if done:
                yield _real_rows(*done)
        if running:
            yield _real_rows(*running)


def _real_rows(result: Any, real: np.ndarray) -> Any:
    return jax.tree.map(lambda x: np.asarray(x)[real], result)
