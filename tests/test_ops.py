"""`ops`, tensors and the backends' own methods, as a user calls them. tests/peers/test_ops.py has PyTorch's values."""

import numpy as np
import pytest

import rustingbrain as rb
from rustingbrain import nn, ops
from rustingbrain.backends.operands import BFLOAT16, Heads
from tests import ops_cases


def random(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("name", ops_cases.CASES)
def test_the_tuned_kernels_agree_with_float64_and_gradients_with_finite_differences(name):
    for seed in range(12):
        function, arrays = ops_cases.draw(name, seed)
        wanted = ops_cases.ours(function, [x.astype(np.float64) for x in arrays], "numpy")
        ops_cases.assert_agree(ops_cases.ours(function, arrays, "cpu"), wanted)
        if name != "negate_and_power":  # it detaches
            assert nn.check_gradient(lambda *xs, f=function: f(ops_cases.Ours(), *xs), *arrays, tolerance=1e-4) < 1e-4


@pytest.mark.parametrize("name", [name for name in ops_cases.CASES if name in ops.__all__])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-12), (BFLOAT16, 3e-2)])
def test_arrays_give_an_array_of_their_type(name, dtype, tolerance):
    function, arrays = ops_cases.draw(name, 0)
    arrays = [x.astype(BFLOAT16).astype(dtype) for x in arrays]
    if name in ("route", "where"):  # their cases go on with NumPy's arithmetic
        function = (lambda m, x: m.route(x, 2)[0]) if name == "route" else (lambda m, x, y: m.where(x > 0, x, y))
    y = function(ops_cases.Ours(), *arrays)
    assert type(y) is np.ndarray
    narrow = name in ("dense", "rms_norm", "swiglu", "rope", "attention", "moe")
    assert y.dtype == (np.float32 if dtype == BFLOAT16 and not narrow else dtype)
    wanted = ops_cases.ours(function, [x.astype(np.float64) for x in arrays], "numpy")[0]
    assert np.linalg.norm(y.astype(np.float64) - wanted) <= tolerance * np.linalg.norm(wanted)


def test_lists_integers_and_no_rows():
    assert ops.dense([[1, 2]], [[3, 4], [5, 6]], [1, 1]).tolist() == [[12, 18]]
    assert ops.cross_entropy([[0.0, 0.0], [1.0, 9.0]], [1, -100]) == pytest.approx([np.log(2), 0])
    none = random(0, 3, 8)
    assert ops.dense(none, random(5, 8)).shape == (0, 3, 5)
    assert ops.rms_norm(none, random(8)).shape == ops.swiglu(none, none).shape == none.shape
    assert ops.rope(none).shape == ops.attention(none, none, none).shape == ops.softmax(none).shape == none.shape
    assert [x.shape for x in ops.route(none, 2)] == [(0, 3, 2)] * 2
    assert ops.cross_entropy(none, np.zeros((0, 3), int)).shape == (0, 3)
    value, (dx, dw) = rb.value_and_grad(lambda x, w: ops.dense(x, w).sum())(none, random(5, 8))
    assert value == 0 and dx.shape == none.shape and not dw.any()


X, Q = random(4, 6, 8), random(2, 5, 4, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.dense(X, random(5, 7)), r"\(4, 6, 8\) and \(5, 7\)"),
        (lambda: ops.dense(X, random(5, 8), random(4)), r"\(4,\)"),
        (lambda: ops.dense(X, random(8)), r"\(8,\)"),
        (lambda: ops.dense(1.0, random(5, 1)), r"\(\)"),
        (lambda: ops.dense(random(3, 0), random(5, 0)), "size 0"),
        (lambda: ops.dense(X.astype(complex), random(5, 8)), "real numbers"),
        (lambda: ops.dense("x", random(5, 8)), "real numbers"),
        (lambda: ops.dense(X, None), "real numbers"),
        (lambda: ops.dense(X, random(5, 8), backend="tpu"), "tpu"),
        (lambda: ops.rms_norm(X, random(4)), r"\(4,\)"),
        (lambda: ops.rms_norm(X, random(8), eps=-1), "eps"),
        (lambda: ops.swiglu(X, X[:2]), r"\(2, 6, 8\)"),
        (lambda: ops.rope(Q[..., :7]), "even"),
        (lambda: ops.rope(X[0]), r"\(6, 8\)"),
        (lambda: ops.attention(Q, Q[:, :, :3], Q[:, :, :3]), "divisor"),
        (lambda: ops.attention(Q, Q[:, :4], Q[:, :4]), r"\(2, 4, 4, 8\)"),
        (lambda: ops.attention(Q, Q, Q[..., :4]), r"\(2, 5, 4, 4\)"),
        (lambda: ops.attention(Q, Q, Q, window=0), "window"),
        (lambda: ops.route(X, 9), "k = 9"),
        (lambda: ops.route(X, 0), "k must"),
        (lambda: ops.moe(X, random(3, 8), random(3, 10, 8), random(3, 8, 4), 2), r"\(3, 10, 8\)"),
        (lambda: ops.cross_entropy(X, np.full((4, 6), 8)), r"targets\[0, 0\] is 8"),
        (lambda: ops.cross_entropy(X, np.full((4, 6), -1)), "is -1"),
        (lambda: ops.cross_entropy(X, np.full((4, 6), 2**32)), "out of range"),
        (lambda: ops.cross_entropy(X, np.zeros((4, 6))), "integers"),
        (lambda: ops.cross_entropy(X, np.zeros((6, 4), int)), r"\(6, 4\)"),
        (lambda: ops.concatenate([X, Q]), "joined"),
        (lambda: ops.softmax(X, 3), "axis 3"),
        (lambda: rb.value_and_grad(lambda x: x)(X), "scalar"),
        (lambda: rb.value_and_grad(lambda x: (x @ x).sum())(X), "multiplied"),
        (lambda: rb.value_and_grad(lambda x: (x + Q).sum())(X), "broadcast"),
        (lambda: nn.Parameter((3,)) * 2, "inside a block or a loss"),
    ],
)
def test_operands_that_do_not_fit(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_values_that_are_not_finite_give_indices_in_range(junk):
    gates, experts = ops.route(np.full((300, 5), junk, np.float32), 3)
    assert np.isnan(gates).all() and (np.sort(experts) == np.arange(3)).all()


def test_value_and_grad_differentiates_floats_and_passes_the_rest():
    def f(x, n, unused, y, scale, power):
        return (x[:n] + y[:n]).sum() * scale**power

    x = np.ones(3, np.float32)
    value, (dx, dunused, dy, dscale) = rb.value_and_grad(f)(x, 3, np.ones(2, np.float16), x, 2.0, power=2)
    assert value == 24 and dx.tolist() == dy.tolist() == [4, 4, 4] and dscale == 24
    assert dunused.dtype == np.float16 and not dunused.any()
    assert not np.shares_memory(*rb.value_and_grad(lambda a, b: (a + b).sum())(x, x)[1])


def test_equality_gives_a_mask():
    x, mask = np.float32([1, 2, 3]), np.float32([1, 0, 1])
    value, (dx, _) = rb.value_and_grad(lambda x, m: (ops.where(m == 0, 0.0, x) + x * (m != 1)).sum())(x, mask)
    assert value == 6 and dx.tolist() == [1, 1, 1]


def test_an_array_may_change_after_its_use():
    def f(x):
        weights, index, total = np.ones(3, np.float32), np.array([0]), 0
        for _ in range(3):
            total = total + (x * weights).sum() + 10 * x[index].sum()
            weights *= 0.5
            index += 1
        return total

    assert rb.value_and_grad(f)(np.ones(3, np.float32))[1][0].tolist() == [11.75] * 3


def test_an_operation_takes_indices():
    pick = nn.op(lambda xp, x, i: x[i], lambda xp, dy, x, i: (xp.eye(len(x))[i].T @ dy, None))
    assert nn.check_gradient(pick, random(4), np.array([2, 0, 2], np.int16)) < 1e-6


def test_numpy_refuses_a_tensor_and_so_does_a_later_call():
    kept = []
    with pytest.raises(TypeError, match=r"rb\.ops"):
        rb.value_and_grad(lambda x: kept.append(x) or np.concatenate([x, x]))(X)
    with pytest.raises(ValueError, match="that made it"):
        rb.value_and_grad(lambda x: (x * kept[0]).sum())(X)


def test_check_gradient_finds_a_wrong_backward():
    def square(factor):
        return nn.op(lambda xp, x: x * x, lambda xp, dy, x: factor * x * dy)

    assert nn.check_gradient(square(2), X) < 1e-6
    with pytest.raises(ValueError, match="argument 1 differs"):
        nn.check_gradient(lambda a, b: a + square(2.01)(b), X, X)


@pytest.fixture(params=["cpu", "numpy"])
def backend(request):
    return rb.get_backend(request.param)


def test_a_backends_dense_takes_a_plain_matrix(backend):
    x, weight = random(300, 256), random(100, 256)
    np.testing.assert_allclose(backend.dense(x, weight), x @ weight.T, atol=1e-3)


def misfits(backend):
    def on(*shape, dtype=np.float32):
        return backend.asarray(random(*shape), dtype)

    def ints(*values):
        return backend.asarray(values, np.int32)

    routing, heads = backend.route(on(6, 4), 2, True), Heads(2, 1, 4)
    return [
        lambda: backend.rms_norm(on(4, 128, 256), None, on(256), 1e-5),
        lambda: backend.rms_norm(on(4, 256), None, on(8), 1e-5),
        lambda: backend.rms_norm(on(4, 256), on(3, 256), on(256), 1e-5),
        lambda: backend.rms_norm(on(8, 8).T, None, on(8), 1e-5),
        lambda: backend.rms_norm(on(4, 8, dtype=np.int32), None, on(8), 1e-5),
        lambda: backend.dense(on(300, 256), on(50, 100)),
        lambda: backend.dense(on(3, 8), on(5, 8), on(4)),
        lambda: backend.dense([[1.0]], on(1, 1)),
        lambda: backend.dense_backward(on(3, 5), on(3, 8), on(5, 8), on(5, 7), None, None),
        lambda: backend.add(on(3, 8), on(2, 8)),
        lambda: backend.swiglu(on(3, 7)),
        lambda: backend.embedding(ints(0, 5), on(5, 8), np.dtype(np.float32)),
        lambda: backend.embedding_backward(on(2, 8), ints(0, -1), on(5, 8)),
        lambda: backend.take_rows(on(2, 8), ints(2)),
        lambda: backend.rope(on(2, 16), ints(0, 3), on(3, 4), heads),
        lambda: backend.attention(on(6, 16), heads, 4),
        lambda: backend.attention(on(6, 12), heads, 3),
        lambda: backend.attention(on(6, 28), Heads(3, 2, 4), 3),
        lambda: backend.cached_attention(on(2, 16), ints(0, 5), on(2, 5, 8), heads),
        lambda: backend.route(on(6, 4), 5, True),
        lambda: backend.expert_dense(on(5, 8), on(4, 3, 8), routing),
        lambda: backend.expert_dense(on(6, 8), on(3, 3, 8), routing),
        lambda: backend.cross_entropy(on(2, 8), ints(0, 8), on(2), False),
        lambda: backend.cross_entropy(on(2, 8), ints(0, 1), on(1), False),
    ]


def test_a_backends_methods_refuse_operands_that_do_not_fit(backend):
    backend.take_rows(random(2, 8), np.zeros(1, np.int32))  # a call that fits must not vouch for its look-alike
    for call in misfits(backend):
        with pytest.raises(ValueError, match="The kernel"):
            call()


def test_the_cpu_backend_refuses_float64_and_a_result_that_it_may_not_write():
    backend, frozen = rb.get_backend("cpu"), random(2)
    with pytest.raises(ValueError, match="not float64"):
        backend.rms_norm(random(4, 8, dtype=np.float64), None, random(8), 1e-5)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="writable"):
        backend.cross_entropy(random(2, 8), np.zeros(2, np.int32), frozen, False)
