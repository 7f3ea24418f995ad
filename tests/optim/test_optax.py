"""Optax's optimisers train, validate and log in `fit` as they do in a plain loop."""

import jax
import numpy as np
import optax
import pytest
from machine import UP_TO_TWO
from optax import contrib
from regression import assert_same, fit, linear, snapshot, squared_error, table

import jaxtrain as jt

DATA, STEPS = table(7), 6
FALLING = optax.linear_schedule(0.1, 0.0, 10)
LABELS = {"kernel": "kernel", "bias": "bias"}


def loss(params):
    return (((DATA["x"] @ params["kernel"] + params["bias"])[:, 0] - DATA["y"]) ** 2).mean()


def plain_loop(optimizer, extra=(), evaluated=lambda state, params: params, seed=0):
    """Return the losses in training and in validation, and the last parameters evaluated."""
    params = snapshot(linear(seed=seed))
    if "slow" in extra:
        params = optax.LookaheadParams.init_synced(params)

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(loss)(getattr(params, "fast", params))
        offered = {"value": value, "grad": grad, "value_fn": loss, "obj_fn": loss}
        offered["grad_fn"] = lambda params, _: jax.grad(loss)(params)
        given = {name: x for name, x in offered.items() if name in extra}
        updates, state = optimizer.update(grad, state, params, **given)
        params = optax.apply_updates(params, updates)
        shown = evaluated(state, params)
        return params, state, shown, (value, loss(shown))

    state, losses = jax.jit(optimizer.init)(params), []
    for _ in range(STEPS):
        params, state, shown, both = step(params, state)
        losses.append(both)
    return np.array(losses), shown


def train(optimizer, **options):
    model, options = linear(), {"epochs": STEPS, "devices": 1} | options
    return model, fit(model, train=[DATA], valid=[DATA], optimizer=optimizer, **options)


def losses_in(run):
    return [(record["loss"], record["val_loss"]) for record in run.history]


def schedule_free_kernel(state, params):
    own = state.inner_states["kernel"].inner_state
    own = own._replace(z=own.z["kernel"])
    return params | {"kernel": contrib.schedule_free_eval_params(own, params["kernel"])}


def sam(**options):
    return contrib.sam(optax.sgd(0.1), optax.chain(contrib.normalize(), optax.sgd(0.01)), **options)


# Each optimiser, what its plain loop needs, and the rates to log: None where there is no one rate.
CASES = {
    "chained": (
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(FALLING, weight_decay=0.1)),
        {},
        [0.1, 0.09, 0.08, 0.07, 0.06, 0.05],
    ),
    "injected": (
        optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adam)(FALLING)),
        {},
        [0.1, 0.09, 0.08, 0.07, 0.06, 0.05],
    ),
    "multi-steps": (
        optax.MultiSteps(optax.sgd(FALLING), 2),
        {},
        [0.1, 0.1, 0.09, 0.09, 0.08, 0.08],
    ),
    "partition": (
        optax.partition({"kernel": optax.adam(0.1), "bias": optax.sgd(0.3)}, LABELS),
        {},
        None,
    ),
    "lookahead": (
        optax.lookahead(optax.sgd(0.1), 2, 0.5),
        {"extra": ["slow"], "evaluated": lambda state, params: params.slow},
        [0.1] * STEPS,
    ),
    "schedule-free": (
        optax.chain(optax.clip(1.0), contrib.schedule_free_adamw(0.1)),
        {"evaluated": lambda state, params: contrib.schedule_free_eval_params(state[1], params)},
        [0.1] * STEPS,
    ),
    "partly-schedule-free": (
        optax.partition({"kernel": contrib.schedule_free_sgd(0.1), "bias": optax.sgd(0.3)}, LABELS),
        {"evaluated": schedule_free_kernel},
        None,
    ),
    "sam": (sam(), {}, None),
    "opaque-sam": (sam(opaque_mode=True), {"extra": ["grad_fn"]}, None),
    "sophia": (contrib.sophia(0.1, update_interval=2), {"extra": ["obj_fn"]}, [0.1] * STEPS),
    "injected-sophia": (
        optax.inject_hyperparams(contrib.sophia, static_args="update_interval")(0.1),
        {"extra": ["obj_fn"]},
        [0.1] * STEPS,
    ),
    "plateau": (
        optax.chain(optax.sgd(0.01), contrib.reduce_on_plateau(0.5, patience=2, rtol=0.9)),
        {"extra": ["value"]},
        [0.01, 0.01, 0.005, 0.005, 0.0025, 0.0025],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_optimiser_trains_validates_and_logs_as_in_a_plain_loop(name, caplog):
    optimizer, needs, rates = CASES[name]
    losses, params = plain_loop(optimizer, **needs)
    model, run = train(optimizer, devices=UP_TO_TWO)
    np.testing.assert_allclose(losses_in(run), losses, rtol=1e-4)
    assert_same(model, params, 1e-4)
    logged = [record.get("learning_rate") for record in run.history]
    assert logged == (pytest.approx(rates, rel=1e-5) if rates else [None] * STEPS)
    assert caplog.messages == []


@pytest.mark.parametrize("name", ["lookahead", "schedule-free", "multi-steps", "plateau"])
def test_an_optimiser_with_more_in_its_state_resumes_exactly_and_quietly(name, tmp_path, caplog):
    optimizer, saved = CASES[name][0], linear(seed=9)
    expected_model, expected = train(optimizer, devices=UP_TO_TWO)
    for epochs in (3, STEPS):
        _, run = train(optimizer, devices=UP_TO_TWO, epochs=epochs, workdir=tmp_path, resume=True)
    assert run.history == expected.history and caplog.messages == []
    run.restore(saved)
    assert_same(saved, expected_model)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adafactor(0.02),
        optax.rprop(0.02),
        optax.chain(optax.scale_by_adam(), optax.scale(0.02), optax.scale(-1)),
    ],
    ids=["adafactor", "rprop", "by-hand"],
)
def test_a_mere_change_of_sign_is_not_logged_as_the_rate(optimizer):
    _, run = train(optimizer, epochs=1)
    assert run.history[0].get("learning_rate", 0.02) == pytest.approx(0.02)


def test_an_optimiser_that_needs_each_examples_gradient_is_refused():
    with pytest.raises(jt.JaxtrainError, match="each example's own gradient"):
        train(contrib.dpsgd(0.1, 1.0, 0.1, key=0))


def assert_members_match_plain_loops(make, rates=(0.02, 0.1)):
    ensemble = jt.fit_ensemble(
        lambda seed: linear(seed=seed),
        squared_error,
        jt.data.arrays(DATA, 7),
        learning_rates=rates,
        optimizer=make(0.01),
        epochs=STEPS,
        devices=1,
        progress=False,
    )
    for seed, rate in enumerate(rates):
        assert_same(ensemble.models[seed], plain_loop(make(rate), seed=seed)[1], 1e-4)
    return [run.history[-1].get("learning_rate") for run in ensemble.runs]


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=1)),
        lambda rate: optax.chain(optax.sgd(rate), optax.ema(0.5)),
    ],
    ids=["clipped-adamw", "smoothed-sgd"],
)
def test_members_train_at_their_own_rates_and_log_them(make):
    assert assert_members_match_plain_loops(make) == pytest.approx([0.02, 0.1])


AWKWARD = {
    "adafactor": optax.adafactor,
    "rprop": optax.rprop,
    "fromage": optax.fromage,
    "schedule-free": contrib.schedule_free_sgd,
    "injected": optax.inject_hyperparams(optax.sgd),
    "scaled-first": lambda rate: optax.chain(optax.scale(0.5), optax.sgd(rate)),
    "clipped-last": lambda rate: optax.chain(optax.sgd(rate), optax.clip(0.03)),
    "decayed-last": lambda rate: optax.chain(optax.sgd(rate), optax.add_decayed_weights(-0.1)),
    "own-link-last": lambda rate: optax.chain(
        optax.sgd(rate),
        optax.GradientTransformation(
            lambda _: (), lambda x, state, _: (jax.tree.map(lambda y: y.clip(-0.03), x), state)
        ),
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_members_rates_are_followed_exactly_or_refused(name):
    try:
        assert_members_match_plain_loops(AWKWARD[name])
    except jt.JaxtrainError as error:
        assert "learning rates" in str(error)
