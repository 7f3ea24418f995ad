"""`watch=True`: the statistics are those of the run's own steps, and the run is not changed."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from events import logged
from flax import nnx
from regression import assert_same, fit, linear, mlp, snapshot, squared_error, table

import jaxtrain as jt
from jaxtrain._train import _watching

KINDS = ("weight", "gradient", "update")


def plain_loop(params, batches, optimizer, frozen=()):
    """Return `{step: {kind: {name: array}}}` for a linear model."""
    fixed = {name: params.pop(name) for name in frozen}

    @jax.jit
    def step(params, state, batch):
        def loss(params):
            both = params | fixed
            return jnp.mean(((batch["x"] @ both["kernel"] + both["bias"])[:, 0] - batch["y"]) ** 2)

        grads = jax.grad(loss)(params)
        return grads, *optimizer.update(grads, state, params)

    state, steps = optimizer.init(params), {}
    for number, batch in enumerate(batches, start=1):
        grads, updates, state = step(params, state, batch)
        steps[number] = {"weight": params, "gradient": grads, "update": updates}
        params = optax.apply_updates(params, updates)
    return steps


def in_order(data, size):
    return [
        {x: y[at : at + size] for x, y in data.items()} for at in range(0, len(data["y"]), size)
    ]


def assert_norms(found, expected, steps, prefix=""):
    for kind in KINDS:
        for name in expected[1][kind]:
            norms = {x: np.linalg.norm(expected[x][kind][name]) for x in steps}
            assert found[f"{kind}_norm/{prefix}{name}"] == pytest.approx(norms, rel=1e-3)


def test_the_norms_are_a_plain_loops_with_accumulation_clipping_an_average_and_freezing(tmp_path):
    model, data, adam = linear(), table(72), optax.adam(0.1)
    clipped = optax.chain(optax.clip_by_global_norm(0.5), adam)
    expected = plain_loop(snapshot(model), in_order(data, 8), clipped, frozen=["bias"])
    model.freeze("bias")
    options = {"optimizer": adam, "accumulate": 2, "clip_norm": 0.5, "ema": 0.9, "epochs": 1}
    train = jt.data.arrays(data, 8, shuffle=False)  # One call could take all its steps.
    fit(model, train=train, workdir=tmp_path, watch=True, **options)
    found = logged(tmp_path)
    assert_norms(found, expected, [1, 2, 4, 8])
    assert not [tag for tag in found if "bias" in tag]


def test_each_member_of_an_ensemble_has_its_own_norms(tmp_path):
    rates, train = [0.1, 0.01], jt.data.arrays(table(32), 8, shuffle=False)
    options = {"optimizer": optax.sgd(0.1), "epochs": 1, "progress": False, "watch": True}
    jt.fit_ensemble(
        lambda seed: linear(seed=seed),
        squared_error,
        train,
        learning_rates=rates,
        workdir=tmp_path,
        **options,
    )
    for seed, rate in enumerate(rates):
        expected = plain_loop(snapshot(linear(seed=seed)), in_order(table(32), 8), optax.sgd(rate))
        assert_norms(logged(tmp_path), expected, [1, 2, 4], prefix=f"{seed}/")


def test_watching_changes_no_bit_and_sees_the_steps_own_dropout_also_after_a_resume(tmp_path):
    def train(folder, **options):
        model = mlp(norm=nnx.BatchNorm, dropout=0.3)  # Its last batch is short, and not padded.
        return model, fit(model, workdir=tmp_path / folder, resume=True, devices=2, **options)

    norms = {}
    plain, run = train(
        "plain", epochs=3, on_step=lambda x: norms.update({x["step"]: x["grad_norm"]})
    )
    train("watched", epochs=1)
    train("watched", epochs=2, watch=True)
    watched, resumed = train("watched", epochs=3)
    assert_same(watched, plain)
    assert resumed.history == run.history
    layers = [x for tag, x in logged(tmp_path / "watched").items() if "gradient_norm/" in tag]
    found = {step: np.linalg.norm([layer[step] for layer in layers]) for step in layers[0]}
    assert found == pytest.approx({step: norms[step] for step in (5, 6, 8)}, rel=1e-5)


def test_a_skipped_step_shows_its_bad_gradient_and_no_update(tmp_path):
    batches = in_order(table(32), 8)
    batches[1]["y"][3] = np.nan
    fit(linear(), train=batches, epochs=1, workdir=tmp_path, watch=True)
    found = logged(tmp_path)
    assert np.isnan(found["gradient_norm/kernel"][2])
    assert found["update_norm/kernel"][2] == 0 < found["update_norm/kernel"][4]
    assert list(found["gradients/kernel"]) == [1, 4]
    assert list(found["updates/kernel"][2].bucket) == [3]


def test_a_histogram_counts_every_weight_and_waits_for_a_batch_of_a_known_shape(tmp_path):
    model = jt.Model("wide", nnx.Linear(3, 500, rngs=nnx.Rngs(0)))
    kernel = snapshot(model)["kernel"]
    batches = [np.ones((4, length, 3), np.float32) for length in (1, 2, 1)]
    fit(model, lambda net, x: jt.Loss(net(x) ** 2), batches, epochs=1, workdir=tmp_path, watch=True)
    histograms = logged(tmp_path)["weights/kernel"]
    assert list(histograms) == [1, 3]
    found, (counts, edges) = histograms[1], np.histogram(kernel, 30)
    assert (found.min, found.max, found.num) == (kernel.min(), kernel.max(), 1500)
    assert list(found.bucket) == counts.tolist()
    assert list(found.bucket_limit) == pytest.approx(edges[1:], abs=1e-6)


@pytest.mark.cpu_only
def test_a_sharded_run_has_the_same_statistics_and_they_gather_nothing(tmp_path):
    def wide(net, batch):
        return jt.Loss((net(batch["x"]) - batch["y"][:, None]) ** 2)

    for name, shard in {"split": True, "whole": False}.items():
        model = jt.Model("wide", nnx.Linear(3, 64, rngs=nnx.Rngs(0)))
        fit(model, wide, epochs=1, shard=shard, workdir=tmp_path / name, watch=True)
    split, whole = logged(tmp_path / "split"), logged(tmp_path / "whole")
    for kind in KINDS:
        norms = f"{kind}_norm/kernel"
        assert split[norms] == pytest.approx(whole[norms], rel=1e-4)
        assert split[f"{kind}s/kernel"][4].num == 3 * 64
    assert split["weights/kernel"][1].bucket == whole["weights/kernel"][1].bucket

    def statistics(params):
        state = types.SimpleNamespace(params=params, grads=params)
        return _watching._statistics(state, state, state)

    columns = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P(None, "x"))
    params = {"kernel": jax.ShapeDtypeStruct((64, 64), np.float32, sharding=columns)}
    program = jax.jit(statistics).lower(params).compile().as_text()
    assert "all-reduce" in program and "all-gather" not in program


def test_an_accelerators_way_of_counting_is_right():
    bins = np.random.default_rng(0).integers(30, size=(20, 9))
    counts = jax.jit(_watching._count_by_comparing)(bins)
    np.testing.assert_array_equal(counts, np.bincount(bins.ravel(), minlength=30))


@pytest.mark.parametrize("cost", [1.5, 40])
def test_one_long_epoch_is_logged_all_along_in_a_small_share_of_its_time(cost, monkeypatch):
    """On a clock of the test's own, a step takes 1 and a rehearsal takes `cost`."""
    steps, progress = [], types.SimpleNamespace(step=0)
    clock = types.SimpleNamespace(perf_counter=lambda: progress.step + cost * len(steps))
    monkeypatch.setattr(_watching, "time", clock)
    step = types.SimpleNamespace(rehearse=lambda *_: ({}, steps.append(progress.step + 1)))
    state = types.SimpleNamespace(params={"w": np.ones(1)}, step=np.int32(0))
    indices = np.zeros((1, 1000, 1, 1))
    call = _watching.Call(indices, indices, count=1000, sizes=np.ones((1000, 1)))
    watch = _watching.Watch(step, writer=None)
    for part in watch.cut(itertools.repeat(call, 200), progress):
        watch.log_if_due(state, part, progress.step + 1, [0])
        progress.step += int(part.count)
    assert progress.step == 200_000
    assert steps[:5] == [1, 2, 4, 8, 16]
    assert cost * sum(x <= 20_000 for x in steps) < 0.05 * 20_000
    assert len(steps) < 300 and np.diff([*steps, 200_000]).max() <= 4000


def test_watching_needs_a_workdir():
    with pytest.raises(jt.InputError, match="watch needs a workdir"):
        fit(linear(), watch=True)
