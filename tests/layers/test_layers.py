import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxtrain as jt
from jaxtrain.layers import _convolution, _depthwise, _stacked
from jaxtrain.layers._joining import join

RNG = np.random.default_rng(0)


def value_and_grads(function, *arguments):
    def score(*arguments):
        y = function(*arguments)
        return jnp.sum(y * jnp.sin(jnp.arange(y.size).reshape(y.shape))), y

    return jax.jit(jax.grad(score, range(len(arguments)), has_aux=True))(*arguments)


def exported(function, platform, *arguments):
    return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()


def assert_close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), first, second)


def plain_lstm(layer, x, lengths):
    """One row and one step at a time."""
    rows = []
    for row, length in zip(x, lengths, strict=True):
        directions = []
        for index, flip in enumerate(
            {"forward": [0], "reverse": [1], "both": [0, 1]}[layer.direction]
        ):
            h = c = jnp.zeros(layer.features)
            outputs = [h] * len(row)
            for t in range(length)[:: -1 if flip else 1]:
                z = row[t] @ layer.input_kernel[index] + h @ layer.hidden_kernel[index]
                i, f, g, o = jnp.split(z + layer.bias[index], 4)
                c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
                outputs[t] = h = jax.nn.sigmoid(o) * jnp.tanh(c)
            directions.append(jnp.stack(outputs))
        rows.append(jnp.concatenate(directions, -1))
    return jnp.stack(rows)


@pytest.mark.parametrize("direction", ["forward", "reverse", "both"])
def test_lstm_has_the_values_and_gradients_of_a_plain_one(direction):
    layer = jt.layers.LSTM(3, 2, direction=direction, rngs=nnx.Rngs(0))
    x, lengths = RNG.normal(size=(3, 4, 3)), [4, 2, 0]
    assert_close(
        value_and_grads(lambda layer, x: layer(x, jnp.array(lengths)), layer, x),
        value_and_grads(lambda layer, x: plain_lstm(layer, x, lengths), layer, x),
    )


def test_an_accelerators_recurrent_loop_is_unrolled_and_gives_the_same(recurrent, monkeypatch):
    layer, x = recurrent(direction="both", rngs=nnx.Rngs(0)), RNG.normal(size=(2, 35, 3))

    def run(layer, x):
        return layer(x, jnp.array([35, 20]))

    sizes = [len(exported(lambda x: run(layer, x), each, x)) for each in ("cpu", "cuda")]
    assert sizes[1] > 1.5 * sizes[0]
    on_cpu = value_and_grads(run, layer, x)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    # Another batch size, so that no trace is reused.
    on_accelerator = value_and_grads(
        lambda layer, x: layer(x[np.array([0, 1, 0])], np.array([35, 20, 1]))[:2], layer, x
    )
    assert_close(on_accelerator, on_cpu)


@pytest.mark.parametrize(("count", "back_end"), [(1, "cpu"), (2, "cpu"), (3, "accelerator")])
def test_stacked_lstms_are_the_layers_in_turn(count, back_end, monkeypatch):
    monkeypatch.setattr(_stacked, "by_back_end", lambda *x, **ways: ways[back_end](*x))
    lstms = [jt.layers.LSTM(2 if k else 3, 2, rngs=nnx.Rngs(k)) for k in range(count)]
    x, kept = RNG.normal(size=(2, 5, 3)), 2.0 * RNG.integers(2, size=(2, 5, 2))

    def in_turn(lstms, x):
        for index, lstm in enumerate(lstms):
            x = lstm(x * kept if index else x)
        return x

    stacked = functools.partial(jt.layers.stacked_lstms, dropout=lambda y: y * kept)
    assert_close(value_and_grads(stacked, lstms, x), value_and_grads(in_turn, lstms, x))
    with pytest.raises(ValueError, match="forward LSTMs of one width"):
        stacked([*lstms, jt.layers.LSTM(2, 3, rngs=nnx.Rngs(0))], x)


def test_lstm_state_stops_at_each_rows_length():
    layer = jt.layers.LSTM(3, 2, rngs=nnx.Rngs(0))
    start = (jnp.ones((1, 2, 2)),) * 2
    y, (hidden, cell) = layer.run(RNG.normal(size=(2, 4, 3)), jnp.array([2, 0]), start)
    assert_close(hidden[0, 0], y[0, 1])
    assert_close((hidden[0, 1], cell[0, 1]), (1, 1))


@pytest.fixture(params=[jt.layers.LSTM, jt.layers.GRU])
def recurrent(request):
    return functools.partial(request.param, 3, 4)


def test_padded_sequences_fed_step_by_step_equal_the_whole(recurrent):
    x, lengths = RNG.normal(size=(3, 5, 3)), np.array([5, 2, 0])
    whole, last = recurrent(rngs=nnx.Rngs(0)).run(x, lengths)
    layer = recurrent(stateful=True, rngs=nnx.Rngs(0))
    steps = [layer(x[:, t : t + 1], (lengths > t).astype(int)) for t in range(5)]
    assert_close(np.concatenate(steps, axis=1), whole)
    assert_close(layer.hidden[...], last[0][0])


def test_a_reset_starts_a_new_sequence_of_any_batch_size(recurrent):
    model, x = jt.Model("r", recurrent(stateful=True, rngs=nnx.Rngs(0))), RNG.normal(size=(3, 5, 3))
    first = model(x)
    assert not np.allclose(model(x), first, atol=1e-3)
    with pytest.raises(jt.JaxtrainError, match="holds 3 sequences"):
        model(x[:2])
    model.reset_internal_states()
    assert_close(model(x[:2]), first[:2])


def test_a_shallow_copy_has_its_own_recurrent_state(recurrent):
    model, x = jt.Model("r", recurrent(stateful=True, rngs=nnx.Rngs(0))), RNG.normal(size=(3, 5, 3))
    copy = model.shallowcopy()
    first, second = model(x), model(x)
    assert_close((copy(x), copy(x)), (first, second))


@pytest.mark.parametrize("direction", ["reverse", "both"])
def test_only_a_forward_layer_can_be_stateful(recurrent, direction):
    with pytest.raises(jt.JaxtrainError, match=f"Only a forward {recurrent.func.__name__} can"):
        recurrent(direction=direction, stateful=True, rngs=nnx.Rngs(0))


def test_a_stateful_gru_carries_only_its_hidden_state():
    model = jt.Model("r", jt.layers.GRU(3, 4, stateful=True, rngs=nnx.Rngs(0)))
    assert model.internal_state_shapes() == {"hidden": (4,)}
    assert set(model.get_parameters(grad_only=False)) == {"bias", "hidden_kernel", "input_kernel"}


@pytest.mark.parametrize(("window", "strides"), [((2, 2), None), ((3, 1), None), ((2, 2), (1, 2))])
def test_max_pool_has_the_values_and_gradients_of_flaxs(window, strides):
    x = RNG.integers(0, 4, size=(2, 7, 9, 3)).astype(np.float32)
    assert_close(
        value_and_grads(lambda x: jt.layers.max_pool(x, window, strides), x),
        value_and_grads(lambda x: nnx.max_pool(x, window, strides or window), x),
    )


def test_batch_norm_is_flaxs_on_the_unmasked_part():
    x = RNG.normal(size=(4, 5, 3)).astype(np.float32)
    mask = np.broadcast_to(np.arange(5) < 3, (4, 5))
    ours, theirs = (
        jt.layers.BatchNorm(3, momentum=0.5),
        nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0)),
    )
    assert_close(ours(np.where(mask[..., None], x, np.nan), mask)[:, :3], theirs(x[:, :3]))
    ours.eval()
    theirs.eval()
    assert_close(ours(x), theirs(x))


def test_dropout_drops_its_share_independently_and_anew_in_each_call():
    dropout = jt.layers.Dropout(0.25, rngs=nnx.Rngs(0))
    first, second = (np.asarray(dropout(jnp.ones((512, 256)))) for _ in range(2))
    assert set(np.unique(first)) == {0, np.float32(1 / 0.75)}
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.005)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
    dropout.eval()
    assert (dropout(jnp.ones(9)) == 1).all()


def test_dropout_can_drop_whole_channels():
    dropout = jt.layers.Dropout(0.5, broadcast_dims=(1,), rngs=nnx.Rngs(0))
    dropped = np.asarray(dropout(jnp.ones((4, 5, 16))))
    assert (dropped == dropped[:, :1]).all() and 0 < (dropped == 0).mean() < 1


def test_a_gru_has_the_values_and_gradients_of_flaxs():
    layer, x = jt.layers.GRU(3, 4, rngs=nnx.Rngs(0)), RNG.normal(size=(2, 5, 3)).astype("f")

    def flax_gru(layer, x):
        cell = nnx.GRUCell(3, 4, rngs=nnx.Rngs(0))
        cell.dense_i.kernel[...], cell.dense_i.bias[...] = layer.input_kernel[0], layer.bias[0]
        cell.dense_h.kernel[...] = layer.hidden_kernel[0]
        hidden = [jnp.zeros((2, 4))]
        for step in range(5):
            hidden.append(cell(hidden[-1], x[:, step])[0])
        return jnp.stack(hidden[1:], axis=1)

    ours = value_and_grads(lambda layer, x: layer(x), layer, x)
    assert_close(ours, value_and_grads(flax_gru, layer, x))


@pytest.mark.parametrize(
    ("image", "kernel", "way"),
    [
        ((2, 5, 7, 1), (3, 3, 1, 4), "_as_product"),
        ((2, 5, 7, 1), (1, 5, 1, 4), "_as_product"),
        ((2, 8, 6, 32), (3, 3, 32, 64), "_winograd"),
        ((1, 7, 4, 32), (3, 9, 32, 32), "_winograd"),
    ],
)
def test_each_way_to_convolve_has_xlas_values_and_gradients(image, kernel, way, monkeypatch):
    def plain(x, kernel):
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)

    x, kernel = (RNG.normal(0, 0.1, shape).astype("f") for shape in (image, kernel))
    taken = mock.Mock(wraps=getattr(_convolution, way))
    monkeypatch.setattr(_convolution, way, taken)
    found = value_and_grads(_convolution.convolve, x, kernel)
    assert_close(found, value_and_grads(plain, x, kernel))
    assert taken.call_count == 1
    on_cpu, on_tpu = (exported(_convolution.convolve, each, x, kernel) for each in ("cpu", "tpu"))
    assert on_tpu.count("stablehlo.convolution") == 1 != on_cpu.count("stablehlo.convolution")


@pytest.mark.parametrize(
    ("strides", "dilation", "inputs"), [((2, 3), (1, 1), 3), ((1, 1), (2, 3), 4)]
)
def test_a_strided_or_dilated_convolution_has_xlas_gradients(strides, dilation, inputs):
    x, kernel = (
        RNG.normal(0, 0.1, shape).astype("f") for shape in [(2, 13, 9, inputs), (3, 2, inputs, 4)]
    )
    assert_close(
        value_and_grads(lambda *x: _convolution.convolve(*x, strides, dilation), x, kernel),
        value_and_grads(lambda *x: _convolution._direct(*x, strides, dilation), x, kernel),
    )


@pytest.mark.parametrize(
    ("height", "size", "stride"), [(4, (3, 3), 2), (3, (3, 1), 2), (1, (1, 5), 1)]
)
def test_adding_shifts_has_the_values_and_gradients_of_a_depthwise_convolution(
    height, size, stride
):
    x, kernel = (RNG.normal(size=shape).astype("f") for shape in [(2, height, 6, 3), (*size, 3)])
    assert_close(
        value_and_grads(lambda *x: _depthwise.depthwise(*x, stride), x, kernel),
        value_and_grads(lambda *x: _depthwise._in_groups(*x, stride), x, kernel),
    )


def test_a_cpu_does_not_repeat_what_is_computed_once():
    def two_uses(x):
        shared = jt.layers.computed_once(x * x)
        return shared + 1, shared - 2

    program = jax.jit(two_uses).lower(jax.device_put(np.ones(8, "f"), jax.devices("cpu")[0]))
    assert program.compile().as_text().count(" multiply(") == 1
    assert "inlineable" not in exported(two_uses, "tpu", np.ones(8, "f"))


def test_a_nearly_shut_lstm_gate_still_opens_in_bfloat16():
    layer = jt.layers.LSTM(1, 1, rngs=nnx.Rngs(0))
    layer.bias[...] = jnp.array([[-8.0, 0, 9, 9]])
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), layer)
    assert float(narrow(jnp.zeros((1, 1, 1)))[0, 0, 0]) == pytest.approx(1 / (1 + np.e**8), 0.01)


def test_an_lstm_takes_a_batch_without_rows():
    assert jt.layers.LSTM(3, 2, rngs=nnx.Rngs(0))(jnp.zeros((0, 4, 3))).shape == (0, 4, 2)


def test_joining_has_the_values_and_gradients_of_concatenation():
    parts = [RNG.normal(size=(2, size, 3)).astype("f") for size in (1, 4, 2)]
    assert_close(
        value_and_grads(lambda *x: join(x, 1), *parts),
        value_and_grads(lambda *x: jnp.concatenate(x, 1), *parts),
    )


def test_a_recurrent_layer_compiles_once_for_calls_outside_a_step(recurrent, caplog):
    layer, x = recurrent(stateful=True, rngs=nnx.Rngs(0)), jnp.ones((2, 1, 3))
    for _ in range(2):
        layer(x)
    with jax.log_compiles():
        layer(x)
    assert caplog.messages == []
