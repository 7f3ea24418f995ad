"""Training by steps, and putting a user's loader back where it was."""

import itertools

import grain
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from regression import assert_same, fit, linear, snapshot, table

import jaxtrain as jt

ROWS = 6  # In batches of 2, so an epoch has 3 steps.
DATA = table(ROWS)


def batch_of(rows):
    return {name: x[rows] for name, x in DATA.items()} | {"row": np.asarray(rows, np.int32)}


def shuffled(seed):
    return [batch_of(x) for x in np.random.default_rng(seed).permutation(ROWS).reshape(-1, 2)]


def endless():
    return (batch for seed in itertools.count() for batch in shuffled(seed))


def objective(net, batch):
    error = net(batch["x"])[:, 0] - batch["y"]
    return jt.Loss(error**2, metrics={"rows": 2 * jnp.eye(ROWS)[batch["row"]]})


def rows_in(batches):
    return [sorted(batch["row"].tolist()) for batch in batches]


def train(loader, *, stop_after=None, **options):
    """Return the model, the run, and the rows that each step was trained on."""
    model, rows, run = linear(), [], None

    def on_step(record):
        rows.append(np.flatnonzero(record["rows"]).tolist())
        if stop_after == ("step", record["step"]):
            raise KeyboardInterrupt

    def on_epoch(record):
        if stop_after == ("epoch", record["epoch"]):
            raise KeyboardInterrupt

    options = {"epochs": None, "devices": 1, "resume": "workdir" in options} | options
    try:
        run = fit(model, objective, loader, on_step=on_step, on_epoch=on_epoch, **options)
    except KeyboardInterrupt:
        if stop_after is None:
            raise
    return model, run, rows


def descended(batches):
    """The parameters after plain gradient descent, in NumPy."""
    params = snapshot(linear())
    for batch in batches:
        error = (batch["x"] @ params["kernel"] + params["bias"])[:, 0] - batch["y"]
        params["kernel"] -= 0.1 * batch["x"].T @ error[:, None] / len(error)
        params["bias"] -= 0.1 * error.mean()
    return params


class Stream:
    """An endless iterator with a position."""

    def __init__(self, drawn):
        self.place, self.drawn = 0, drawn

    def __iter__(self):
        return self

    def __next__(self):
        epoch, index = divmod(self.place, 3)
        self.place += 1
        self.drawn.append(self.place)
        return shuffled(epoch)[index]

    def get_state(self):
        return str(self.place).encode()

    def set_state(self, state):
        self.place = int(state.decode())


class Cursor:
    """Shuffles with a generator of its own, and turns to a new epoch after its last batch."""

    def __init__(self, drawn):
        self.rng, self.order, self.index, self.drawn = np.random.default_rng(0), None, 0, drawn

    def __iter__(self):
        if self.order is None:
            self.order = self.rng.permutation(ROWS).reshape(-1, 2)
        while self.index < 3:
            self.index += 1
            self.drawn.append(self.index)
            yield batch_of(self.order[self.index - 1])
        self.order, self.index = None, 0

    def state_dict(self):
        return {"rng": self.rng.bit_generator.state, "place": (self.order, self.index)}

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state["rng"]
        self.order, self.index = state["place"]


class LikeTorchData:
    """Each pass starts afresh, apart from the first after `load_state_dict`."""

    def __init__(self, drawn):
        self.epoch, self.index, self.loaded, self.drawn = 0, 0, 0, drawn

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.index, self.loaded = self.loaded, 0
        return self._batches()

    def _batches(self):
        for batch in shuffled(self.epoch)[self.index :]:
            self.index += 1
            self.drawn.append(self.index)
            yield batch

    def state_dict(self):
        return {"yielded": self.index}

    def load_state_dict(self, state):
        self.loaded = state["yielded"]


class ByEpoch:
    def __init__(self):
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        return iter(shuffled(self.epochs[-1]))


class Reshuffling:
    def __init__(self):
        self.seeds = itertools.count()

    def __iter__(self):
        return iter(shuffled(next(self.seeds)))


def grain_dataset(epochs=1):
    return grain.MapDataset.source(shuffled(0)).shuffle(seed=1).repeat(epochs)


def unthreaded(dataset):
    return dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def first(count, loader):
    """The batches that a plain loop over epochs would draw."""

    def batches():
        for epoch in itertools.count():
            getattr(loader, "set_epoch", int)(epoch)
            yield from loader

    return list(itertools.islice(batches(), count))


def test_steps_take_just_so_many_batches_from_an_endless_iterator(caplog):
    iterator, batches = endless(), first(8, endless())
    model, run, _ = train(iterator, steps=7, eval_every=3)
    assert [record["step"] for record in run.history] == [3, 6, 7]
    assert_same(model, descended(batches[:7]), 1e-5)
    assert rows_in([next(iterator)]) == rows_in(batches[7:])
    assert caplog.messages == []


def test_an_iterator_that_runs_out_is_trained_on_whole_and_reported(caplog):
    model, run, _ = train(iter(shuffled(0)), steps=5)
    assert run.history[-1]["step"] == 3 and "after 3 of the 5 steps" in caplog.text
    assert_same(model, descended(shuffled(0)), 1e-5)


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        (endless(), {"epochs": 2}, "steps=N"),
        (endless(), {"steps": 2, "valid": endless()}, "valid is an iterator"),
        (endless(), {"steps": 0}, "steps must be"),
        (iter(()), {"steps": 2}, "no batches"),
    ],
)
def test_what_an_iterator_cannot_do_is_refused(loader, options, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        train(loader, **options)


@pytest.mark.parametrize("resident", [True, False])
def test_steps_run_across_the_epochs_of_arrays_until_the_first_limit(resident):
    data = jt.data.arrays(batch_of(range(ROWS)), 2, shuffle=False, resident=resident)
    batches = [batch_of([x, x + 1]) for x in (0, 2, 4)] * 3
    for epochs, ends in ((None, [3, 6, 7]), (2, [3, 6])):
        model = linear()
        run = fit(model, objective, data, epochs=epochs, steps=7, devices=1)
        assert [record["step"] for record in run.history] == ends
        assert_same(model, descended(batches[: ends[-1]]), 1e-5)


def test_an_epoch_that_ends_with_the_last_step_is_kept_like_the_others(tmp_path):
    data = jt.data.arrays(batch_of(range(ROWS)), 2)
    model, run, _ = train(data, steps=6, keep_every=1, workdir=tmp_path)
    kept = linear(seed=9)
    run.restore(kept, 2)
    assert_same(kept, model)


def test_a_named_schedule_is_as_long_as_the_steps():
    optimizer = jt.optim.named("sgd", lr=0.1, schedule="cosine", warmup=0)
    run = fit(
        linear(), objective, endless(), optimizer=optimizer, epochs=None, steps=8, eval_every=1
    )
    rates = [record["learning_rate"] for record in run.history]
    to_a_hundredth = optax.cosine_decay_schedule(0.1, decay_steps=7, alpha=0.01)
    np.testing.assert_allclose(rates, to_a_hundredth(np.arange(8)), rtol=1e-4)


@pytest.mark.parametrize("kind", [Stream, Cursor, LikeTorchData])
def test_a_loader_with_a_state_resumes_exactly_and_replays_nothing(kind, tmp_path, caplog):
    batches, rows, options = first(11, kind([])), [], {"steps": 11, "workdir": tmp_path}
    # In mid-epoch, after an epoch's last step, and after its evaluation.
    for stop in (("step", 4), ("step", 6), ("step", 9) if kind is Stream else ("epoch", 3), None):
        drawn = []
        model, _, more = train(kind(drawn), stop_after=stop, **options)
        rows += more
        # At the very end of a pass, one batch is drawn only for its shapes.
        assert len(drawn) <= len(more) + (kind is not Stream and len(rows) - len(more) in (6, 9))
    assert rows == rows_in(batches)
    assert_same(model, descended(batches), 1e-5)
    assert caplog.messages == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter(grain_dataset(3)),
        lambda: unthreaded(grain_dataset(None)),
        lambda: grain_dataset(1),
    ],
    ids=["iterator", "endless-dataset", "dataset-of-one-epoch"],
)
def test_grain_resumes_exactly_and_quietly(make, tmp_path, caplog):
    batches, rows = first(8, make()), []
    for stop in (("step", 4), ("step", 6), None):
        model, _, more = train(make(), steps=8, workdir=tmp_path, stop_after=stop)
        rows += more
    assert rows == rows_in(batches)
    assert_same(model, descended(batches), 1e-5)
    assert caplog.messages == []


def test_grain_does_not_read_again_what_was_trained_on(tmp_path):
    read = []
    dataset = grain.MapDataset.range(20).map(lambda x: read.append(x) or batch_of([0, 1 + x % 5]))
    train(unthreaded(dataset), steps=4, workdir=tmp_path)
    train(unthreaded(dataset), steps=6, workdir=tmp_path)
    assert read == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("through_sampler", [False, True])
def test_set_epoch_is_called_once_before_each_pass_counting_from_zero(through_sampler):
    class Holder:
        sampler = ByEpoch()

        def __iter__(self):
            return iter(self.sampler)

    _, _, rows = train(Holder() if through_sampler else Holder.sampler, epochs=3)
    assert Holder.sampler.epochs == [0, 1, 2]
    assert rows == rows_in(first(9, endless()))


@pytest.mark.parametrize("make", [ByEpoch, lambda: shuffled(0)], ids=["set_epoch", "list"])
def test_a_loader_that_repeats_itself_resumes_exactly_and_quietly(make, tmp_path, caplog):
    rows = []
    for stop in (("step", 4), ("epoch", 2), None):
        rows += train(make(), epochs=3, workdir=tmp_path, stop_after=stop)[2]
    assert rows == rows_in(first(9, make()))
    assert caplog.messages == []


@pytest.mark.parametrize("stop", [("step", 4), ("epoch", 1), ("epoch", 2)], ids=str)
def test_a_loader_that_cannot_be_put_back_is_reported_once(stop, tmp_path, caplog):
    train(Reshuffling(), epochs=3, workdir=tmp_path, stop_after=stop)
    assert caplog.messages == []
    _, run, _ = train(Reshuffling(), epochs=3, workdir=tmp_path)
    assert run.history[-1]["step"] == 9
    assert len(caplog.messages) == 1 and "can't be put back" in caplog.text


def test_a_generator_that_starts_again_is_wound_on_and_that_is_said(tmp_path, caplog):
    train(endless(), steps=4, workdir=tmp_path)
    model, _, _ = train(endless(), steps=7, workdir=tmp_path)
    assert_same(model, descended(first(7, endless())), 1e-5)
    assert len(caplog.messages) == 1 and "4 batches were replayed" in caplog.text


def test_a_generator_that_is_still_where_it_was_loses_no_batch(tmp_path):
    iterator = endless()
    train(iterator, steps=4, workdir=tmp_path)
    model, _, _ = train(iterator, steps=7, workdir=tmp_path)
    assert_same(model, descended(first(7, endless())), 1e-5)


def test_a_run_that_is_given_more_steps_is_the_run_that_had_them_all(tmp_path, caplog):
    data = jt.data.arrays(batch_of(range(ROWS)), 2)
    expected, _, expected_rows = train(data, steps=8)
    rows = []
    for steps in (4, 6, 8):  # In mid-epoch, and at an epoch's end.
        model, run, more = train(data, steps=steps, workdir=tmp_path)
        rows += more
    assert rows == expected_rows
    assert [(x["epoch"], x["step"]) for x in run.history] == [(1, 3), (2, 4), (2, 6), (3, 8)]
    assert_same(model, expected)
    assert caplog.messages == []


class Cursor:
    """Keeps its position in itself, so that a new pass goes on from where any other is."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        while self.position < 5:
            self.position += 1
            yield table(4, seed=self.position)
        self.position = 0


def test_one_loader_serves_training_validation_and_the_full_batch():
    options = {"eval_every": 2, "full_batch": True, "devices": 1}
    expected = fit(linear(), train=list(Cursor()), valid=list(Cursor()), **options)
    assert fit(linear(), train=(one := Cursor()), valid=one, **options).history == expected.history


def test_an_evaluation_that_moves_the_training_loader_is_refused():
    loader = Cursor()
    loader.get_state, loader.set_state = lambda: loader.position, print
    with pytest.raises(jt.JaxtrainError, match="a loader of its own"):
        fit(linear(), train=loader, eval_every=2, evaluate=lambda _: {"n": len(list(loader))})
