import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from regression import fit, linear, table

import jaxtrain as jt
from jaxtrain.optim._schedules import SCHEDULES, make_rates, momentum_cycle


def updates(optimizer, grads):
    params = jnp.ones(())
    step = lambda state, grad: optimizer.update(grad, state, params)[::-1]  # noqa: E731
    return np.asarray(jax.lax.scan(step, optimizer.init(params), jnp.asarray(grads, float))[1])


def rates(schedule, steps=101, extra=0, **options):
    optimizer = jt.optim.named("sgd", lr=1, momentum=0, schedule=schedule, **options).build(steps)
    return -updates(optimizer, [1] * (steps + extra))


@pytest.mark.parametrize(
    ("name", "options", "reference"),
    [
        ("sgd", {}, optax.sgd(0.1, 0.9)),
        (
            "sgd",
            {"weight_decay": 0.5},
            optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, 0.9)),
        ),
        ("Adam", {"momentum": 0.5}, optax.adam(0.1, b1=0.5)),
        ("adamw", {"weight_decay": 0.5}, optax.adamw(0.1, weight_decay=0.5)),
        ("rmsprop", {"momentum": 0.5}, optax.rmsprop(0.1, momentum=0.5)),
        ("adagrad", {}, optax.adagrad(0.1)),
    ],
)
def test_named_optimisers_are_optaxs(name, options, reference):
    optimizer, grads = jt.optim.named(name, lr=0.1, **options).build(), [1, -2, 0.5, 3]
    np.testing.assert_allclose(updates(optimizer, grads), updates(reference, grads), rtol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", {0: 1, 100: 1}),
        ("cosine", {0: 1, 50: 0.505, 100: 0.01}),
        ("exponential", {0: 1, 50: 0.1, 100: 0.01}),
        ("step", {33: 1, 34: 0.1, 66: 0.1, 67: 0.01, 100: 0.01}),
        ("one-cycle", {0: 0.04, 15: 0.52, 30: 1, 65: 0.505, 100: 0.01}),
    ],
)
def test_schedules_have_their_shapes_and_hold_their_last_rate(schedule, expected):
    found = rates(schedule, extra=50)
    np.testing.assert_allclose(found[list(expected)], list(expected.values()), rtol=1e-4)
    assert set(found[100:]) == {found[100]}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_warm_up_rises_to_the_peak_even_when_it_fills_the_run(schedule):
    for found in (rates(schedule, warmup=10), rates(schedule, 10, extra=1, warmup=10)):
        assert 0 < found[0] <= 0.11
        assert (np.diff(found[:10]) > 0).all()
        assert found[:11].max() == pytest.approx(1)


def test_one_cycle_lowers_momentum_while_the_rate_is_high():
    momentum = momentum_cycle(0.9, make_rates("one-cycle", 1, 101, 0))
    assert [float(momentum(step)) for step in (0, 30, 100)] == pytest.approx([0.9, 0.8, 0.9])
    velocity = -updates(jt.optim.named("sgd", lr=1, schedule="one-cycle").build(101), [1] * 101)
    velocity /= rates("one-cycle")
    assert (velocity[30] - 1) / velocity[29] == pytest.approx(0.8, rel=1e-4)


def test_a_schedule_asks_for_its_length_when_the_batches_have_none():
    class Batches:
        def __iter__(self):
            return iter([table()])

    with pytest.raises(ValueError, match="steps=N"):
        fit(linear(), train=Batches(), optimizer=jt.optim.named(schedule="cosine"))
    run = fit(linear(), train=Batches(), optimizer=jt.optim.named(schedule="cosine", steps=2))
    assert [line["learning_rate"] for line in run.history] == pytest.approx([1e-3, 1e-5])


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(optax.linear_schedule(1, 0, 10)),
        optax.inject_hyperparams(optax.adam)(optax.linear_schedule(1, 0, 10)),
    ],
)
def test_the_rate_of_a_plain_optax_optimiser_is_logged(optimizer):
    run = fit(linear(), train=[table()], optimizer=optimizer)
    assert [line["learning_rate"] for line in run.history] == pytest.approx([1, 0.9])


def test_held_parameters_stay_put_despite_weight_decay_and_then_move():
    model, kernels = linear(), []
    first = np.array(model.module.kernel[...])
    optimizer = jt.optim.named("adamw", weight_decay=0.5, hold=["kernel"], hold_steps=3)
    fit(model, optimizer=optimizer, on_step=lambda _: kernels.append(model.module.kernel[...]))
    assert [np.array_equal(kernel, first) for kernel in kernels[:5]] == [True] * 3 + [False] * 2
    with pytest.raises(ValueError, match="no parameter 'kern'"):
        fit(model, optimizer=jt.optim.named(hold="kern", hold_steps=1))


def first_muon_update(gradient, **options):
    optimizer, params = jt.optim.named("muon", lr=1, **options).build(), jnp.ones_like(gradient)
    return np.asarray(optimizer.update(gradient, optimizer.init(params), params)[0])


@pytest.mark.parametrize("shape", [(36, 16), (3, 3, 8, 16), (2, 36, 16)])
def test_muon_moves_a_weak_direction_about_as_far_as_a_strong_one(shape):
    gradient = np.random.default_rng(0).normal(size=shape) * np.geomspace(1, 20, 16)
    update = first_muon_update(jnp.asarray(gradient), weight_decay=0)
    matrices = update.reshape(-1, 16) if len(shape) == 4 else update
    sizes = np.linalg.svd(matrices, compute_uv=False)
    assert sizes.max() / sizes.min() < 2 and (update * gradient).sum() < 0
    assert np.sqrt(np.mean(update**2)) == pytest.approx(0.2, rel=0.3)


@pytest.mark.parametrize("shape", [(16,), (2, 16)])
def test_muon_leaves_vectors_to_adam_and_decays_the_weights_directly(shape):
    gradient = jnp.asarray(np.random.default_rng(0).normal(size=shape))
    np.testing.assert_allclose(first_muon_update(gradient), -np.sign(gradient) - 0.1, rtol=1e-4)
