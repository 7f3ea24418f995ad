import jax
import numpy as np
import optax
import pytest
from flax import nnx
from machine import UP_TO_TWO
from regression import assert_same, fit, mlp, squared_error, table

import jaxtrain as jt

SIZES = (60, 25, 5)
LABELS = np.repeat(["a", "b", "c"], SIZES)


def mixed(noise=0.3, seed=0):
    """Three unequal groups, each with its own inputs and its own line."""
    rng = np.random.default_rng(seed)
    centres, slopes = (np.repeat(rng.normal(0, 2, (3, 3)), SIZES, axis=0) for _ in range(2))
    x = centres + rng.normal(0, noise, centres.shape)
    weights = np.exp(rng.normal(0, 1.5, len(x))) * (rng.random(len(x)) > 0.2)
    arrays = {"x": x, "y": (x * slopes).sum(1), "w": weights, "row": np.arange(len(x))}
    return {name: np.float32(array) for name, array in arrays.items()}


def line():
    layer = nnx.Linear(3, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    return jt.Model("line", layer)


def kernel(model):
    return np.asarray(model.get_parameters()["kernel"], float)[:, 0]


def weighted_error(net, batch):
    return jt.Loss(squared_error(net, batch).values, weights=batch["w"])


def gradient(data, theta, rows=slice(None), weights=None):
    x, y = data["x"][rows].astype(float), data["y"][rows]
    return np.average(2 * (x @ theta - y)[:, None] * x, axis=0, weights=weights)


def estimates(data, name, objective=squared_error, *, batch_size=6, copies=200, strata=LABELS):
    """Return what the optimiser is given at each step, while the kernel stays at 0."""
    data, strata = jax.tree.map(lambda x: np.repeat(x, copies, axis=0), (data, strata))
    model, source = line(), jt.data.arrays(data, batch_size)
    model.module.log = nnx.Param(np.zeros((source.steps, 3), np.float32))

    def update(grads, step, params=None):
        zeros = optax.tree.zeros_like(grads)
        return zeros | {"log": zeros["log"].at[step].set(grads["kernel"][:, 0])}, step + 1

    logger = optax.GradientTransformation(lambda _: 0, update)
    options = {"gradient": jt.optim.Estimator(name, refresh_every=1), "strata": strata}
    fit(model, objective, source, optimizer=logger, epochs=1, devices=1, **options)
    log = np.asarray(model.get_parameters()["log"], float)
    return log[log.any(axis=1)]  # A batch without any weight makes no update.


def assert_unbiased(draws, truth):
    error = draws.std(0) / len(draws) ** 0.5
    assert (np.abs(draws.mean(0) - truth) < 4 * error).all()
    assert (error < 0.03 * np.linalg.norm(truth)).all()


@pytest.mark.parametrize("name", ["stratified", "scsg", "scott"])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_mean_estimate_is_the_full_gradient(name, weighted):
    data = mixed(noise=1)
    draws = estimates(data, name, weighted_error if weighted else squared_error, batch_size=3)
    assert_unbiased(draws, gradient(data, np.zeros(3), weights=data["w"] if weighted else None))


def test_a_stratified_batch_stays_unbiased_with_more_strata_than_rows():
    data = mixed()
    draws = estimates(data, "stratified", weighted_error, strata=np.sqrt(data["row"]).astype(int))
    assert_unbiased(draws, gradient(data, np.zeros(3), weights=data["w"]))


def test_strata_cut_the_variance_of_a_uniform_batch_of_equal_size():
    data = mixed()
    per_row = [gradient(data, np.zeros(3), [row]) for row in range(sum(SIZES))]
    uniform = np.var(per_row, axis=0).sum()
    spread = {x: estimates(data, x).var(0).sum() for x in ("stratified", "scsg", "scott")}
    assert spread["scsg"] == pytest.approx(uniform / 18, rel=0.15)
    within = [np.var(np.array(per_row)[x == LABELS], axis=0).sum() for x in "abc"]
    assert spread["scott"] == pytest.approx(np.square(SIZES) @ within / 90**2 / 6, rel=0.15)
    assert spread["scott"] < uniform / 18 / 2
    assert spread["stratified"] < uniform / 6 / 2


@pytest.mark.parametrize("name", ["stratified", "scott"])
def test_with_one_step_an_anchor_and_uniform_strata_the_estimate_is_exact(name):
    data, model, theta = mixed(noise=0), line(), np.zeros(3)
    estimator = jt.optim.Estimator(name, refresh_every=1)
    options = {"gradient": estimator, "strata": LABELS, "optimizer": optax.sgd(0.01), "epochs": 1}
    fit(model, weighted_error, jt.data.arrays(data, 30), **options)
    for _ in range(3):
        theta -= 0.01 * gradient(data, theta, weights=data["w"])
    np.testing.assert_allclose(kernel(model), theta, rtol=1e-4)


@pytest.mark.parametrize("name", ["scott", "scsg"])
def test_a_run_matches_numpy_step_for_step(name):
    data, model, size, rate, most, gamma = mixed(), line(), 6, 0.04, 5, 0.6
    data = data | {"y": data["x"].sum(1) + 0.1 * data["y"]}
    batches, seen, thetas = np.arange(90).reshape(-1, size), [], []

    def recorded(net, batch):
        jax.debug.callback(lambda rows: seen.append(np.array(rows, int)), batch["row"])
        return squared_error(net, batch)

    run = fit(
        model,
        recorded,
        jt.data.arrays(data, size, shuffle=False),
        optimizer=optax.sgd(rate),
        gradient=jt.optim.Estimator(name, refresh_every=most, gamma=gamma),
        strata=LABELS,
        devices=1,
        on_step=lambda _: thetas.append(kernel(model)),
    )
    drawn = (rows for rows in seen if not (rows == batches).all(1).any())
    theta, left, ages = np.zeros(3), 0, []
    for rows, found in zip([*batches, *batches], thetas, strict=True):
        if not left:
            anchor, left, sample = theta, most, np.concatenate([next(drawn) for _ in SIZES])
            g = gradient(data, anchor, sample)
            if name == "scott":
                parts = [sample[LABELS[sample] == label] for label in "abc"]
                assert [len(part) for part in parts] == [size] * 3
                g = np.average([gradient(data, anchor, x) for x in parts], axis=0, weights=SIZES)
            ages.append(0)
        v = gradient(data, theta, rows) - gradient(data, anchor, rows) + g
        theta, left, ages[-1] = theta - rate * v, left - 1, ages[-1] + 1
        left *= name == "scsg" or v @ v > gamma * g @ g
        np.testing.assert_allclose(found, theta, rtol=1e-4, atol=1e-5)
    assert (min(ages[:-1]) < most) == (name == "scott")
    assert next(drawn, None) is None
    assert run.history[-1]["anchor_refreshes"] == len(ages)
    assert run.history[-1]["gradient_evaluations"] == size * (2 * len(thetas) + 3 * len(ages))


def test_both_passes_share_their_dropout_and_only_one_moves_the_statistics():
    models, norms = [mlp(dropout=0.5) for _ in range(2)], []
    options = {"optimizer": optax.sgd(0.0), "epochs": 1, "devices": UP_TO_TWO}
    fit(models[0], **options)
    fit(models[1], gradient="scott", on_step=lambda x: norms.append(x["grad_norm"]), **options)
    assert_same(*models, 1e-6)
    assert norms == pytest.approx([norms[0]] * 4, rel=1e-5)


@pytest.mark.parametrize("name", ["stratified", "scott"])
def test_results_agree_across_devices_and_micro_batches(name):
    models = [line(), line()]
    for model, layout in zip(
        models, [{"devices": 1}, {"devices": 4, "accumulate": 2}], strict=True
    ):
        options = {"gradient": name, "strata": LABELS, "optimizer": "adam"} | layout
        fit(model, weighted_error, jt.data.arrays(mixed(), 10), **options)
    assert_same(*models, 1e-6)


def test_a_resume_between_two_anchors_is_exact(tmp_path):
    whole, resumed = mlp(dropout=0.2), mlp(dropout=0.2, seed=1)
    options = {"gradient": jt.optim.Estimator("scott", refresh_every=7), "strata": "time:3"}
    expected = fit(whole, epochs=3, **options)
    fit(mlp(dropout=0.2), epochs=1, workdir=tmp_path, **options)
    run = fit(resumed, epochs=3, workdir=tmp_path, resume=True, **options)
    assert_same(whole, resumed)
    assert run.history == expected.history
    with pytest.raises(ValueError, match=r"strata\.count was 3, and is now 4"):
        fit(resumed, workdir=tmp_path, resume=True, **options | {"strata": "time:4"})


def test_rows_whose_weight_depends_on_the_model_can_all_be_drawn():
    data, model = mixed(noise=0), line()
    data["y"] = data["x"].sum(1)

    def late(net, batch):
        """Only the first group counts until the model has moved."""
        counts = (batch["row"] < SIZES[0]) | (net.kernel[...] != 0).any()
        return jt.Loss(squared_error(net, batch).values, weights=counts)

    options = {"gradient": "scott", "strata": LABELS, "epochs": 40, "devices": 1}
    fit(model, late, jt.data.arrays(data, 6), optimizer=optax.sgd(0.03), **options)
    np.testing.assert_allclose(data["x"] @ kernel(model), data["y"], atol=0.05)


def test_a_change_in_a_callback_moves_the_anchor():
    model = line()
    options = {"gradient": jt.optim.Estimator("scsg", refresh_every=100), "epochs": 3}
    run = fit(model, on_epoch=lambda _: model.sync_from(line()), **options)
    assert [x["anchor_refreshes"] for x in run.history] == [1, 2, 3]


def test_a_non_finite_anchor_is_drawn_again():
    data, model = table(), line()
    data["y"][7] = np.nan
    run = fit(model, train=jt.data.arrays(data, 5), gradient="scott", strata="time:4", epochs=4)
    assert 0 < run.skipped_steps < 20
    assert np.isfinite(kernel(model)).all()


def test_thousands_of_strata_give_the_exact_gradient():
    data = table(3000)
    draws = estimates(data, "scott", strata=np.arange(3000), batch_size=1000, copies=1)
    np.testing.assert_allclose(draws, [gradient(data, np.zeros(3))] * 3, rtol=1e-3)


@pytest.mark.parametrize("resident", [True, False])
def test_the_full_batch_figures_are_exact(resident, monkeypatch):
    monkeypatch.setattr("jaxtrain._train._tracing._MOST_ROWS_IN_A_CHUNK", 5)
    data, model = mixed(), line()
    source = jt.data.arrays(data, 16, resident=resident)
    last = fit(model, weighted_error, source, optimizer="adam", full_batch=True).history[-1]
    theta = kernel(model)
    loss = np.average((data["x"] @ theta - data["y"]) ** 2, weights=data["w"])
    norm = np.linalg.norm(gradient(data, theta, weights=data["w"]))
    assert (last["full_loss"], last["full_grad_norm"]) == pytest.approx((loss, norm), rel=1e-5)
    assert last["gradient_evaluations"] == 180
    assert "anchor_refreshes" not in last


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient": "svrg"}, "plain, stratified, scsg, scott"),
        ({"train": [table()]}, "streamed from the host"),
        ({"strata": "series"}, "Choose from time:N, cluster:N, y,"),
        ({"strata": "series", "gradient": "plain"}, "no strata policy 'series'"),
        ({"strata": "time"}, "such as time:4"),
        ({"strata": "cluster:0"}, "at least 1"),
        ({"strata": [1, 2]}, "each of the 50 rows"),
        ({"objective": lambda net, b: jt.Loss(net(b["x"]), 0 * b["y"])}, "weight 0"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        fit(line(), **{"gradient": "scott"} | options)
