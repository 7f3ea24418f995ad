"""Every network and layer goes through `jax.export` with symbolic sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxtrain as jt
from jaxtrain.zoo import find_network, options_of, trait
from jaxtrain.zoo._registry import _BUILT_IN
from jaxtrain.zoo._vgsl._layers import KINDS
from jaxtrain.zoo._vgsl._syntax import PRESETS, blocks, parse

PLATFORMS = ("cpu", "cuda", "tpu")
SMALL = {"width": 8, "heads": 2, "blocks": 1, "depth": 1, "trend_width": 8, "season_width": 8}
COVARIATES = {"known": 2, "calendar": 2, "past": 1, "static": 2}
# The first branches reach one width by different arithmetic, and some layers shorten it by one.
ALL_KINDS = (
    "[1,8,0,1 Mp1,2,1,1 Cl1,3,1 (Mp2,2 Cr2,2,1,2,2) Ct3,3,4,1,1,1,2 Mp2,3,1,2 Gn2 Do0.1,2 "
    "(I Cl1,1,4) A3,4 S2(0x2)2,3 Cl1,2,4 Grys4 Lbx2 O1s4]"
)


def exported(function, *inputs, constraints=()):
    """Each input is its shape as text, or a pair of that and its type."""
    scope = jax.export.SymbolicScope(constraints)
    pairs = [x if isinstance(x, tuple) else (x, np.float32) for x in inputs]
    shapes = [jax.export.symbolic_shape(shape, scope=scope) for shape, _ in pairs]
    specs = [jax.ShapeDtypeStruct(x, dtype) for x, (_, dtype) in zip(shapes, pairs, strict=True)]
    return jax.export.export(jax.jit(function), platforms=PLATFORMS)(*specs)


def with_random_weights(net):
    """Layers that start at zero would hide whatever comes before them."""
    rng = np.random.default_rng(0)
    for _, variable in nnx.to_flat_state(nnx.state(net, nnx.Param)):
        value = np.asarray(variable[...])
        variable.set_value(jax.device_put(np.float32(value + rng.normal(0, 0.05, value.shape))))
    net.eval()
    return net


def assert_close(found, expected):
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(other).all()
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4)


def check_forecaster(network, options, covariates, sizes):
    is_multivariate = trait(network, "multivariate")
    spec = jt.zoo.ForecastSpec(
        context=12,
        horizon=10,  # Beyond one pass of the tiny pretrained networks.
        season=2,
        outputs=2,
        lookback=trait(network, "lookback")(2),
        series=3 if is_multivariate else 1,
        **covariates,
    )
    net = with_random_weights(network(spec, rngs=nnx.Rngs(0), **options))
    rows, steps = (3, spec.series) if is_multivariate else (3,), spec.history + spec.horizon
    shapes = [(spec.history,), (spec.history,), (), (steps, spec.known), (steps, spec.calendar)]
    shapes += [(spec.history, spec.past), (spec.static,)]
    rng = np.random.default_rng(0)
    window = jt.zoo.Window(*(rng.normal(size=rows + x).astype(np.float32) for x in shapes))
    window = window._replace(observed=np.float32(window.observed > -1))

    def forecast(*fields):
        window = jt.zoo.Window(*fields)
        if not hasattr(net, "sample"):
            return jax.tree.leaves(net(window))
        paths = net.sample(window, lambda outputs, step: outputs[..., 0], 2)
        return [paths, net(window, paths[:, 0])]

    program = exported(forecast, *(", ".join(["b", *map(str, x.shape[1:])]) for x in window))
    if sizes:
        expected = jax.jit(forecast)(*window)
    for size in sizes:
        found = program.call(*(field[:size] for field in window))
        assert_close(found, [np.asarray(x)[:size] for x in expected])


def check_recognizer(net, least, sizes):
    inputs = f"b, {net.height}, w, 1", ("b", np.int32)
    program = exported(lambda *x: net(*x), *inputs, constraints=[f"w >= {least}"])
    assert str(program.out_avals[0].shape[0]) == "b"
    for rows, width in sizes:
        images = np.random.default_rng(0).random((rows, net.height, width, 1), np.float32)
        widths = np.int32(width - 3 * np.arange(rows))
        assert_close(program.call(images, widths), jax.jit(lambda *x: net(*x))(images, widths))


@pytest.mark.parametrize("name", _BUILT_IN)
def test_a_network_exports_once_for_any_size(name, tiny_pretrained, miniature_ppocr):
    network = find_network(name)
    options = options_of(network, SMALL | tiny_pretrained.get(name, {}).get("model_options", {}))
    if issubclass(network, jt.zoo.RecognizerNet):
        options |= options_of(network, {"layers": 1, "kernel": 3, "stem": "Cr3,3,2 Mp2,2"})
        net = network(jt.zoo.RecognizerSpec(16, 1, classes=5), rngs=nnx.Rngs(0), **options)
        net.height = 16
        check_recognizer(with_random_weights(net), 32, [(1, 32), (2, 43)])
        return
    read = {role: COVARIATES[role] for role in COVARIATES if role in trait(network, "covariates")}
    check_forecaster(network, options, read, sizes=[1, 3])
    if read:
        check_forecaster(network, options, {}, sizes=[])


def test_vgsl_of_every_kind_of_layer_exports_for_any_width():
    assert {block.kind for block in blocks(parse(ALL_KINDS).body)} == set(KINDS)
    net = with_random_weights(jt.zoo.VGSL(5, vgsl=ALL_KINDS, rngs=nnx.Rngs(0)))
    check_recognizer(net, 32, [(1, 32), (2, 43)])


@pytest.mark.parametrize("vgsl", [*sorted({*PRESETS} - {"default"}), "[1,1,0,8 Gbxs4]"])
def test_the_presets_export_for_any_width(vgsl):
    net = jt.zoo.VGSL(5, vgsl=vgsl, rngs=nnx.Rngs(0))
    net.eval()
    check_recognizer(net, 32, [])


def test_the_layers_export_for_any_batch_and_length():
    rngs, layers = nnx.Rngs(0), jt.layers
    lstms = [layers.LSTM(4, 4, rngs=rngs) for _ in range(2)]
    stateful, dropout = layers.GRU(4, 4, stateful=True, rngs=rngs), layers.Dropout(0.5, rngs=rngs)
    norm, mlp = layers.BatchNorm(4), jt.zoo.MLP([4, 8, 4], rngs=rngs)
    layers.add_lora(jt.Model("mlp", mlp), rank=2)

    def run(x, labels):
        """In training mode. The conformer and VGSL have the other layers."""
        x = nnx.clone(norm)(nnx.clone(dropout)(nnx.clone(stateful)(x)))
        x = mlp(layers.join([layers.stacked_lstms(lstms, x), layers.rotated(x, first=2)], axis=1))
        rows = jnp.ones(x.shape[0], int)
        return x, layers.ctc_loss(x, rows * x.shape[1], labels, rows * labels.shape[1]).values

    program = exported(run, "b, t, 4", ("b, n", np.int32))
    rng = np.random.default_rng(0)
    inputs = rng.random((3, 5, 4), np.float32), rng.integers(1, 4, (3, 2), np.int32)
    assert_close(program.call(*inputs), jax.jit(run)(*inputs))
