"""Equal programs share their compiled code, and programs that differ in anything don't."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain._parallel import AXIS, Devices, _programs, jit
from jaxtrain._sameness import update_jax_copies

A, B = np.float32([1, 2]), np.float32([3, 5])


def last_differs(value):
    table = np.zeros(10_000, np.float32)
    table[-1] = value
    return lambda a, b: jax.jit(lambda a: a + jnp.sum(table))(a)


def from_the_host(value):
    return lambda a, b: jax.pure_callback(lambda x: x + np.float32(value), a, a)


@pytest.mark.parametrize(
    "pair",
    [
        (lambda a, b: a + 1, lambda a, b: b + 1),
        (lambda a, b: a - b, lambda a, b: b - a),
        [lambda a, b, zero=zero: jnp.copysign(a, zero) for zero in (0.0, -0.0)],
        (lambda a, b: a**2, lambda a, b: a**3),
        (lambda a, b: {"x": a + 1}, lambda a, b: {"y": a + 1}),
        (last_differs(1), last_differs(2)),
        (from_the_host(1), from_the_host(2)),
        [lambda a, b, key=jax.random.key(x): jax.random.normal(key, a.shape) for x in (0, 1)],  # noqa: B008
    ],
)
def test_programs_that_are_nearly_equal_give_their_own_results(pair):
    for function in pair:
        jax.tree.map(np.testing.assert_allclose, jit(function)(A, B), function(A, B))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shared_first", [False, True])
def test_an_edit_of_one_programs_table_does_not_reach_an_equal_program(dtype, shared_first):
    def scaled_by_a_new_table():
        memory = np.ones(1100, dtype)
        # JAX uses the very memory of an array that starts at a multiple of 64 bytes.
        table = memory[-memory.ctypes.data % 64 // memory.itemsize :][:1000]
        return table, jit(lambda a: jnp.asarray(table)[7] * a)

    (table, first), (_, second) = scaled_by_a_new_table(), scaled_by_a_new_table()
    first(A)
    if shared_first:
        second(A)
    table[7] = 3
    update_jax_copies([table])
    assert second(A).tolist() == second(jax.device_put(A, jax.devices()[0])).tolist() == [1, 2]


def test_a_kept_program_holds_on_to_nothing_that_its_function_did():
    class Data:
        factor = 7

    def use(data):
        jit(lambda a: a * data.factor)(A)
        return weakref.ref(data)

    data = use(Data())
    gc.collect()
    assert data() is None


def test_only_the_latest_programs_are_kept(monkeypatch):
    monkeypatch.setattr(_programs, "_RECENT", {})
    monkeypatch.setattr(_programs, "_MOST_PROGRAMS", 2)
    programs = [jit(lambda a, k=k: a + k) for k in range(3)]
    assert [program(A)[0] for program in programs * 2] == [1, 2, 3] * 2
    assert len(_programs._RECENT) == 2


def test_the_same_function_is_another_program_on_other_devices_or_axes():
    def run(count, out_axes):
        count_devices = Devices(count).pmap(
            lambda x, _: x * jax.lax.axis_size(AXIS),
            in_axes=(None, 0),
            out_axes=out_axes,
            donate=False,
        )
        return count_devices(A, np.zeros(count)).tolist()

    assert [run(1, 0), run(1, None), run(2, None)] == [[[1, 2]], [1, 2], [2, 4]]


def test_an_input_without_elements_never_reaches_the_compiler():
    """JAX 0.11.2 crashes on this, as it would on a forecaster's window without covariates."""
    join = Devices(2).pmap(
        lambda *parts: jnp.concatenate(parts, -1, dtype=float), in_axes=0, out_axes=0, donate=False
    )
    parts = np.ones((2, 3, 2), np.float32), np.ones((2, 3, 0), np.int8), np.ones((2, 3, 0), "f")
    program = jax.jit(join).lower(*parts).as_text()
    (inputs,) = [line for line in program.splitlines() if "@main" in line]
    assert "2x3x2xf32" in inputs and "2x3x0x" not in inputs
    np.testing.assert_array_equal(join(*parts), parts[0])
