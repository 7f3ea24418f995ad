"""What a head is: it turns a network's outputs into a loss and into quantiles."""

from typing import Any, NamedTuple

import jax
import numpy as np


class Output(NamedTuple):
    """A network's description of some steps, and what a head needs to interpret it.

    A head does not see the data's own units, but ones that float32 holds well, and they differ
    between training and prediction. So it must place and size its forecast by `loc` and `scale`.
    All fields but `outputs` broadcast to the shape of the steps, which is (rows, horizon).

    Attributes:
        outputs: The network's, shape (rows, horizon, head.outputs).
        loc: The centre of the window's history, or the one that the network gave.
        scale: The spread of the history, or the one that the network gave.
        zero: Where the data's 0 lies. A value `y` is `(y - zero) * unit` in the data's own units.
        unit: See `zero`.
        std: The standard deviation of the series' training values. Only a loss is given it.

    Examples:
        >>> output = jt.zoo.Output(jnp.ones((1, 2, 1)), loc=5.0, scale=2.0, zero=0.0, unit=1.0)
        >>> (output.loc + output.scale * output.outputs[..., 0]).tolist()
        [[7.0, 7.0]]
    """

    outputs: Any
    loc: Any
    scale: Any
    zero: Any
    unit: Any
    std: Any = None


class Head:
    """The distribution that a network predicts, and its loss.

    A subclass sets `outputs`, and defines `parameters`, `loss` and `quantiles`. It has no trainable
    variables, and a run stores its fields. To change only a loss, subclass a head that exists.

    Attributes:
        outputs: How many numbers the network gives for each step.
        calibration: How the validation windows correct its quantiles. "stretch" scales them around
            the median towards 80% coverage. With "residuals" they come from the errors, for a head
            whose parameters are a value and a scale. With None they are used as they are.
        counts: The target must be whole numbers of at least 0, and so are the forecasts.

    Examples:
        >>> class Laplace(jt.zoo.Head):
        ...     outputs = 2
        ...
        ...     def parameters(self, output):
        ...         loc = output.loc + output.scale * output.outputs[..., 0]
        ...         scale = output.scale * (jax.nn.softplus(output.outputs[..., 1]) + 1e-3)
        ...         return jnp.stack([loc, scale], axis=-1)
        ...
        ...     def loss(self, output, y):
        ...         loc, scale = jnp.unstack(self.parameters(output), axis=-1)
        ...         return jnp.abs(y - loc) / scale + jnp.log(2 * scale)
        ...
        ...     def quantiles(self, parameters, levels):
        ...         from scipy.stats import laplace
        ...
        ...         return laplace.ppf(levels, parameters[..., :1], parameters[..., 1:])
        >>> options = dict(model="dlinear", epochs=1, refit=False, progress=False)
        >>> jt.forecast.train(np.sin(np.arange(64)), horizon=4, head=Laplace(), **options)
        Forecaster(dlinear, Laplace head, horizon 4, context 20, season 1)
    """

    outputs: int = 1
    calibration: str | None = "stretch"
    counts: bool = False

    def parameters(self, output: Output) -> jax.Array:
        """Return the distribution's parameters, shape (..., parameters). It runs on the device."""
        raise NotImplementedError(f"{type(self).__name__} must define parameters(output).")

    def loss(self, output: Output, y: jax.Array) -> jax.Array:
        """Return the loss of each step, in the shape of `y`. Missing steps are masked for it."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(output, y).")

    def quantiles(self, parameters: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return shape (..., levels), for any levels. It runs on the host, in float64.

        `jt.forecast.jax_export` passes JAX's `parameters`, and refuses a head that needs NumPy's.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define quantiles(parameters, levels)."
        )

    def draw(self, parameters: jax.Array, key: jax.Array) -> jax.Array:
        """Return one random value for each set of parameters. Only `deepar` needs this."""
        raise NotImplementedError(f"{type(self).__name__} does not define draw(parameters, key).")

    @property
    def has_samples(self) -> bool:
        """Whether it defines `draw`. An autoregressive network needs that."""
        return type(self).draw is not Head.draw
