import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from regression import assert_same, fit, linear, lowered, mlp, snapshot, squared_error, table

import jaxtrain as jt
from jaxtrain._train import _loop, _skipping
from jaxtrain._train._calls import Batches, deal
from jaxtrain._train._fit_step import FitStep
from jaxtrain._train._skipping import only_if


def least_squares_step(params, x, y, weights, lr, clip=np.inf):
    """One step of gradient descent on the weighted mean squared error, in plain NumPy."""
    residual = 2 * weights * (x @ params["kernel"][:, 0] + params["bias"][0] - y) / weights.sum()
    grads = {"kernel": (x.T @ residual)[:, None], "bias": residual.sum(keepdims=True)}
    shrink = min(1, clip / np.sqrt(sum((g**2).sum() for g in grads.values())))
    return {name: params[name] - lr * shrink * grads[name] for name in params}


def weighted(net, batch):
    return jt.Loss(squared_error(net, batch).values, batch["w"])


@pytest.fixture
def loops(monkeypatch):
    """The loops that `fit` runs, for a look at their state."""
    seen, run = [], _loop.Loop.run
    monkeypatch.setattr(_loop.Loop, "run", lambda self: seen.append(self) or run(self))
    return seen


@pytest.mark.parametrize(
    ("devices", "accumulate", "resident", "clip"),
    [(1, 1, True, None), (4, 1, True, None), (4, 2, False, None), (3, 4, True, 0.5)],
)
def test_training_matches_numpy_with_uneven_weighted_batches(devices, accumulate, resident, clip):
    data = table(23) | {"w": np.arange(23, dtype=np.float32) % 4}
    model = linear()
    expected = snapshot(model)
    for start in [0, 10, 20] * 2:
        x, y, w = (data[name][start : start + 10] for name in "xyw")
        expected = least_squares_step(expected, x, y, w, 0.05, clip or np.inf)
    train = jt.data.arrays(data, 10, shuffle=False, resident=resident)
    run = fit(model, weighted, train, devices=devices, accumulate=accumulate, clip_norm=clip)
    assert_same(model, expected, 1e-5)
    assert run.history[-1]["gradient_evaluations"] == 46


@pytest.mark.parametrize("accumulate", [1, 3])
def test_one_and_four_devices_agree_with_masked_batch_norm(accumulate):
    models, runs = [mlp(), mlp()], []
    for model, devices in zip(models, (1, 4), strict=True):
        # The last batch has 3 rows, so one device sees only padding.
        train, valid = jt.data.arrays(table(47), 11), jt.data.arrays(table(13, 1), 6)
        runs.append(fit(model, train=train, valid=valid, devices=devices, accumulate=accumulate))
    assert_same(*models, 1e-4)
    assert runs[0].history[-1] == pytest.approx(runs[1].history[-1], rel=1e-4)


def test_batch_statistics_leave_out_padding():
    model, data = mlp(), table(5)
    hidden = data["x"] @ snapshot(model)["hidden/kernel"]
    fit(model, train=[data], epochs=1)
    np.testing.assert_allclose(model.module.norm.mean[...], hidden.mean(0) / 2, atol=1e-6)
    np.testing.assert_allclose(model.module.norm.var[...], (1 + hidden.var(0)) / 2, atol=1e-6)


def test_replicas_stay_identical_with_flax_batch_norm_and_dropout(loops):
    fit(mlp(norm=nnx.BatchNorm, dropout=0.5), optimizer=optax.adam(0.1))
    for leaf in jax.tree.leaves(loops[0].state):
        first, *others = (np.asarray(shard.data) for shard in leaf.addressable_shards)
        assert len(others) == 3
        assert all(np.array_equal(first, other) for other in others)


def test_dropout_masks_differ_by_device_step_and_micro_batch_and_follow_the_seed():
    def masks(seed):
        seen = []

        def objective(net, batch):
            jax.debug.callback(lambda m: seen.append(tuple(m.tolist())), net.dropout(jnp.ones(40)))
            return squared_error(net, batch)

        fit(mlp(dropout=0.5), objective, [table(8)], accumulate=2, seed=seed)
        jax.effects_barrier()
        return set(seen)

    first = masks(0)
    assert len(first) == 4 * 2 * 2
    assert masks(0) == first
    assert not masks(1) & first


def test_evaluation_counts_each_example_once_without_dropout():
    model, valid = mlp(dropout=0.5), table(13, 1)
    run = fit(model, valid=jt.data.arrays(valid, 6))
    model.module.eval()
    assert run.history[-1]["val_loss"] == pytest.approx(squared_error(model, valid).values.mean())


def test_metrics_take_the_losses_weights_or_their_own():
    data = {"x": table(7)["x"], "w": np.arange(21.0).reshape(7, 3) % 2, "n": np.arange(7.0)}

    def objective(net, batch):
        x, n = batch["x"], batch["n"]
        metrics = {"same": x, "row": n, "own": (x[:, 0], n), "vector": jnp.stack([x, -x], -1)}
        return jt.Loss(jnp.where(batch["w"] > 0, x + 0 * net(x), jnp.nan), batch["w"], metrics)

    source = jt.data.arrays(data, 3)
    record = fit(linear(), objective, source, valid=source).history[-1]
    mean = np.average(data["x"], weights=data["w"])
    for prefix in ("", "val_"):
        assert record[prefix + "loss"] == record[prefix + "same"] == pytest.approx(mean)
        assert record[prefix + "vector"] == pytest.approx([mean, -mean])
        assert record[prefix + "row"] == pytest.approx(
            np.average(data["n"], weights=data["w"].sum(1))
        )
        assert record[prefix + "own"] == pytest.approx(
            np.average(data["x"][:, 0], weights=data["n"])
        )


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda net, b: jt.Loss(net(b["x"]).mean()), "one value for each"),
        (lambda net, b: jt.Loss(net(b["x"])[:, 0], b["x"]), "its weights must"),
        (lambda net, b: (net(b["x"]), {}), "must return jt.Loss"),
        (lambda net, b: jt.Loss(net(b["x"]), metrics={"epoch": b["y"]}), "can't be called"),
    ],
)
def test_a_malformed_loss_is_explained(objective, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        fit(linear(), objective)


def test_a_non_finite_step_changes_nothing_and_is_counted(caplog):
    good, bad = table(8), table(8, 1)
    bad["x"][5, 0] = np.nan
    clean, dirty = mlp(), mlp()
    expected = fit(clean, train=[good, good], optimizer=optax.adam(0.1))
    run = fit(dirty, train=[good, bad, good], optimizer=optax.adam(0.1))
    assert_same(clean, dirty)
    assert run.skipped_steps == 2
    assert run.history[-1]["loss"] == expected.history[-1]["loss"]
    assert "2 of 6 steps were skipped" in caplog.text


def error_of(net, batch):
    return squared_error(net, batch).values


MASKING = {
    "weights": lambda net, b: jt.Loss(error_of(net, b), b["known"]),
    "where": lambda net, b: jt.Loss(jnp.where(jnp.isnan(b["y"]), 0, error_of(net, b))),
    "product": lambda net, b: jt.Loss(error_of(net, b) * b["known"]),
}


def with_a_gap():
    data = table(16)
    data["y"][11] = np.nan
    return data | {"known": np.float32(np.isfinite(data["y"]))}


@pytest.mark.parametrize("name", MASKING)
def test_a_nan_that_is_only_masked_is_named(name):
    with pytest.raises(jt.JaxtrainError, match=r"batch\['y'\] has NaN .* only masked"):
        fit(linear(), MASKING[name], jt.data.arrays(with_a_gap(), 8), accumulate=2)


def test_a_nan_that_padding_repeats_is_not_taken_for_a_masked_one():
    batch = table(5)
    batch["y"][0] = np.nan  # Four devices have eight places, and the sixth repeats this row.
    assert fit(linear(), train=[table(5, 1), batch]).skipped_steps == 2


def test_a_step_names_a_masked_nan_by_the_time_that_it_writes():
    step = jt.Step(linear(), MASKING["weights"], optax.sgd(0.1))
    state, _ = step(step.init(), jax.tree.map(np.nan_to_num, with_a_gap()))
    with pytest.raises(jt.JaxtrainError, match="only masked"):
        step.write(step(state, with_a_gap())[0])


def test_a_nan_that_the_objective_makes_at_weight_zero_is_refused():
    def objective(net, batch):
        return jt.Loss((net(batch["x"])[:, 0] - jnp.log(batch["y"])) ** 2, batch["y"] > 0)

    with pytest.raises(jt.JaxtrainError, match="where its weight is 0"):
        fit(linear(), objective, [table(8)])


def test_a_run_may_not_skip_a_large_share_of_its_steps_unless_told_to():
    train = jt.data.arrays(with_a_gap(), 4, shuffle=False)
    with pytest.raises(jt.JaxtrainError, match=r"21 of 84 steps were skipped.*max_nonfinite"):
        fit(linear(), train=train, epochs=30)
    assert fit(linear(), train=train, epochs=30, max_nonfinite=30).skipped_steps == 30


def test_a_finite_loss_with_an_infinite_gradient_is_skipped():
    model = linear()
    run = fit(model, lambda net, batch: jt.Loss(jnp.sqrt(net.bias[0]) + batch["y"]))
    assert run.skipped_steps == 8
    assert_same(model, linear())


@pytest.mark.parametrize("resident", [True, False])
def test_only_an_unbroken_streak_of_non_finite_steps_stops_the_run(resident):
    data = table(8)
    data["y"][[0, 1, 3, 4, 6, 7]] = np.inf
    train = jt.data.arrays(data, 1, shuffle=False, resident=resident)
    assert fit(linear(), train=train, epochs=1, max_nonfinite=3).skipped_steps == 6
    model = linear()
    with pytest.raises(jt.JaxtrainError, match="4 steps in a row"):
        fit(model, train=train, epochs=2, max_nonfinite=4)
    assert np.isfinite(snapshot(model)["kernel"]).all()


def test_a_batch_without_weight_does_not_move_momentum():
    full, empty = table(8) | {"w": np.ones(8)}, table(8) | {"w": np.zeros(8)}
    first, second = linear(), linear()
    fit(first, weighted, [full], optimizer=optax.adam(0.1))
    assert fit(second, weighted, [full, empty], optimizer=optax.adam(0.1)).skipped_steps == 0
    assert_same(first, second)


def test_bfloat16_computes_narrow_and_keeps_float32_parameters():
    seen = set()

    def objective(net, batch):
        prediction = net(batch["x"])[:, 0]
        seen.add((prediction.dtype.name, batch["y"].dtype.name))
        return jt.Loss((prediction - batch["y"]) ** 2)

    narrow, wide = mlp(), mlp()
    fit(narrow, objective, precision="bfloat16")
    fit(wide)
    assert seen == {("bfloat16", "float32")}
    assert {x.dtype.name for x in snapshot(narrow).values()} == {"float32"}
    assert_same(narrow, wide, 0.05)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.noisy_sgd(0.1, eta=1e-6, key=0),
        optax.MultiSteps(optax.sgd(0.2), 2),
        optax.contrib.schedule_free_adamw(0.3),
        optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()),
        optax.partition({"a": optax.adam(0.3), "b": optax.sgd(0.1)}, {"kernel": "a", "bias": "b"}),
    ],
    ids=["lbfgs", "polyak", "keyed", "multi-steps", "aliased", "plateau", "partition"],
)
def test_any_optax_optimiser_trains_and_resumes(optimizer, tmp_path):
    options = {"train": jt.data.arrays(table(), 50), "optimizer": optimizer}
    model = linear()
    fit(model, **options, epochs=15, workdir=tmp_path)
    run = fit(linear(), **options, epochs=30, workdir=tmp_path, resume=True)
    assert run.history[-1]["loss"] < run.history[0]["loss"] / 20


def test_a_line_search_sees_the_same_loss_on_any_number_of_devices():
    first, second = linear(), linear()
    for model, devices in ((first, 1), (second, 4)):
        fit(model, train=[table(10)], optimizer=optax.lbfgs(), devices=devices)
    assert_same(first, second, 1e-4)


def test_many_steps_share_a_call_and_nothing_recompiles(loops):
    compilations, counts = [], []

    def listener(event, _, **__):
        compilations.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        source = jt.data.arrays(table(), 8)
        options = {"valid": source, "stopper": jt.EarlyStopping(), "eval_every": 5, "epochs": 5}
        fit(mlp(), train=source, on_epoch=lambda _: counts.append(sum(compilations)), **options)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert loops[0].train.capacity == 7
    assert 0 < counts[1] == counts[-1]


def test_convolutions_stay_out_of_device_loops_on_a_cpu(loops):
    model = jt.Model("c", nnx.Conv(1, 1, 3, rngs=nnx.Rngs(0)))
    fit(model, lambda net, batch: jt.Loss(net(batch["x"][..., None]) ** 2), accumulate=4)
    text = lowered(loops[0], "cpu")
    assert "stablehlo.convolution" in text
    assert "stablehlo.while" not in text


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_step_lowers_for_accelerators(loops, platform):
    fit(mlp(dropout=0.1), precision="bfloat16", epochs=1)
    assert "all_reduce" in lowered(loops[0], platform)


def test_an_exported_step_is_the_accelerators_own(loops):
    model = jt.Model("c", nnx.Conv(1, 1, 3, rngs=nnx.Rngs(0)))
    fit(model, lambda net, batch: jt.Loss(net(batch["x"][..., None]) ** 2), accumulate=4)

    def control_flow(platform):
        """Count loops, and branches on the data, which turn a condition into an index."""
        text = lowered(loops[0], platform)
        indices = set(re.findall(r"(%\d+) = stablehlo.convert .*<i1>\) -> tensor<i32>", text))
        cases = re.findall(r'"stablehlo.case"\((%\d+)\)', text)
        return text.count("stablehlo.while"), sum(x in indices for x in cases)

    assert control_flow("cpu") == (0, 1)
    assert control_flow("cuda") == control_flow("tpu") == (1, 0)


def test_only_the_cpus_branch_of_a_choice_of_platform_is_counted():
    def convolving(x):
        return jax.lax.conv(x[:, None], jnp.ones((1, 1, 1)), (1,), "SAME")[:, 0]

    def centred(x):
        return x - x.mean(0)

    def traced(change):
        def objective(net, batch):
            return squared_error(net, batch | {"x": change(batch["x"])})

        step = FitStep(linear(), objective, devices=1)
        source = Batches.of(jt.data.arrays(table(), 16), step.devices)
        return step.trace(source.example(), training=True)

    def choice(**ways):
        return traced(lambda x: jax.lax.platform_dependent(x, **ways))

    for own, other in [(convolving, centred), (centred, convolving)]:
        alone = traced(own)
        for found in choice(cpu=own, default=other), choice(cuda=other, default=own):
            assert found.operations == alone.operations
            assert found.may_loop("cpu") == (own is centred) and found.may_loop("tpu")
    assert choice(cpu=centred, default=abs).digest != choice(cpu=centred, default=jnp.sin).digest


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (3, 10), (10, 10), (13, 13)])
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_dealing_places_each_row_once_in_the_same_micro_batch(rows, size, micro_batches):
    def members(devices):
        places, real = deal(rows, size, devices, micro_batches)
        assert places.max() < rows
        return [places[:, m][real[:, m]].tolist() for m in range(micro_batches)]

    assert members(4) == members(1)
    assert [row for micro_batch in members(4) for row in micro_batch] == list(range(rows))


def test_an_accelerators_way_to_skip_a_step_gives_a_cpus_result(monkeypatch):
    data = table(24)
    data["y"][9] = np.nan
    train, models = jt.data.arrays(data, 8, shuffle=False), [mlp(), mlp()]
    options = {"train": train, "optimizer": optax.adam(0.01), "ema": 0.9, "clip_norm": 0.5}
    fit(models[0], **options)
    monkeypatch.setattr(_skipping, "only_if", lambda *x, donated: only_if(*x, donated=False))
    assert fit(models[1], **options).history[-1]["skipped_steps"] == 2
    assert_same(*models, 1e-5)
