"""Seeded random calls of every function of `ops` and every Tensor operation.

A case gives a function of (m, *floats) and its arguments. m is `rb.ops`, or a PyTorch stand-in with the same names.
"""

import numpy as np

import rustingbrain as rb

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def size(rng, most=40):
    return int(
        rng.choice(
            [1, 2, 3, 7, 8, 16, 17, 33, 40, 64, 70][
                : np.searchsorted([1, 2, 3, 7, 8, 16, 17, 33, 40, 64, 70], most, "right")
            ]
        )
    )


def leading(rng):
    return tuple(int(n) for n in rng.integers(1, 5, rng.integers(4)))


def floats(rng, *shape, scale=1.0):
    """In one of several layouts: contiguous, transposed, every second element, reversed, or repeated along an axis."""
    x, layout = (scale * rng.standard_normal(shape)).astype(np.float32), rng.integers(5)
    if not shape:
        return np.array(x)
    if layout == 1:
        return np.asfortranarray(x)
    if layout == 2:
        return np.repeat(x, 2, axis=-1)[..., ::2]
    if layout == 3:
        return x[::-1]
    return np.broadcast_to(x[:1], shape) if layout == 4 and len(shape) > 2 else x


def broadcastable(rng, shape):
    return tuple(1 if rng.random() < 0.3 else n for n in shape[rng.integers(len(shape) + 1) :])


@case
def dense(rng):
    n_in, n_out = size(rng, 70), size(rng, 70)
    arrays = floats(rng, *leading(rng), n_in), floats(rng, n_out, n_in), floats(rng, n_out)
    return (lambda m, *xs: m.dense(*xs)), arrays[: rng.integers(2, 4)]


@case
def large_dense(rng):
    return (lambda m, x, w: m.dense(x, w)), (floats(rng, 2, 35, 70), floats(rng, 65 + size(rng), 70))


@case
def rms_norm(rng):
    n = 1 + size(rng, 70)
    return (lambda m, x, gain: m.rms_norm(x, gain, eps=0.01)), (floats(rng, *leading(rng), n), floats(rng, n))


@case
def swiglu(rng):
    shape = *leading(rng), size(rng, 70)
    return (lambda m, gate, up: m.swiglu(gate, up)), (floats(rng, *shape, scale=3), floats(rng, *shape))


@case
def rope(rng):
    base, shape = rng.choice([100.0, 10000.0]), (*leading(rng)[:2], size(rng), size(rng, 3), 2 * size(rng, 17))
    return (lambda m, x: m.rope(x, base=base)), (floats(rng, *shape),)


@case
def attention(rng):
    start, n_kv, group, n = (*leading(rng)[:1], 1 + size(rng, 70)), size(rng, 2), size(rng, 3), size(rng, 33)
    window = [None, 2, 5, 500][rng.integers(4)]
    arrays = floats(rng, *start, n_kv * group, n), floats(rng, *start, n_kv, n), floats(rng, *start, n_kv, n)
    return (lambda m, q, k, v: m.attention(q, k, v, window=window)), arrays


@case
def route(rng):
    n = 1 + size(rng, 17)
    k = int(rng.integers(1, n + 1))
    return (lambda m, x: m.route(x, k)[0] * (1 + m.route(x, k)[1])), (floats(rng, *leading(rng), n),)


@case
def moe(rng):
    n, d, h = 1 + size(rng, 3), size(rng, 33), size(rng, 17)
    k = int(rng.integers(1, n + 1))
    weights = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in [(n, d), (n, 2 * h, d), (n, d, h)]]
    return (lambda m, *xs: m.moe(*xs, k)), (floats(rng, *leading(rng), d), *weights)


@case
def cross_entropy(rng):
    start, n = leading(rng), 1 + size(rng, 70)
    targets = np.where(rng.random(start) < 0.2, -100, rng.integers(n, size=start))
    return (lambda m, x: m.cross_entropy(x, targets)), (floats(rng, *start, n, scale=3),)


def _elementwise(name):
    def draw(rng):
        x = floats(rng, *leading(rng), scale=4)
        return (lambda m, x: getattr(m, name)(x)), (np.array(abs(x) + 0.1) if name in ("log", "sqrt") else x,)

    return draw


def _along_an_axis(name):
    def draw(rng):
        shape = *leading(rng), size(rng)
        axis = int(rng.integers(-len(shape), len(shape)))
        return (lambda m, x: getattr(m, name)(x, axis)), (floats(rng, *shape, scale=5),)

    return draw


def _binary(function):
    def draw(rng):
        shape = leading(rng)
        a, b = (floats(rng, *broadcastable(rng, shape)) for _ in range(2))
        b, number, kind = np.array(b + 2 * np.sign(b)), float(rng.normal(3)), rng.integers(5)
        return [
            (lambda m, a, b: function(a, b), (a, b)),
            (lambda m, a: function(a, number), (a,)),
            (lambda m, b: function(number, b), (b,)),
            (lambda m, x: function(x, m.constant(b)), (a,)),
            (lambda m, x: function(m.constant(a), x), (b,)),
        ][kind]

    return draw


def _reduction(name):
    def draw(rng):
        shape, keep = leading(rng), bool(rng.integers(2))
        axes = tuple(i - len(shape) * int(rng.integers(2)) for i in range(len(shape)) if rng.random() < 0.5)
        axis = None if not axes else axes[0] if len(axes) == 1 else axes
        options = {} if axis is None else dict(axis=axis, keepdims=keep)
        return (lambda m, x: getattr(x, name)(**options)), (floats(rng, *shape),)

    return draw


CASES |= {name: _elementwise(name) for name in ("exp", "log", "sqrt", "tanh", "sigmoid", "log_sigmoid", "relu", "gelu")}
CASES |= {name: _along_an_axis(name) for name in ("softmax", "log_softmax")}
CASES |= {name: _reduction(name) for name in ("sum", "mean")}
CASES |= {
    "add": _binary(lambda a, b: a + b),
    "subtract": _binary(lambda a, b: a - b),
    "multiply": _binary(lambda a, b: a * b),
    "divide": _binary(lambda a, b: a / b),
}


@case
def negate_and_power(rng):
    power = [0, 1, 2, 3, -1, 0.5][rng.integers(6)]
    return (lambda m, x: -((x * x + 1) ** power) + x.detach()), (floats(rng, *leading(rng)),)


@case
def matmul(rng):
    stack, (m, k, n) = leading(rng)[:2], (size(rng) for _ in range(3))
    left = (k,) if rng.random() < 0.2 else (*broadcastable(rng, stack), m, k)
    right = (k,) if rng.random() < 0.2 else (*broadcastable(rng, stack), k, n)
    return (lambda _, a, b: a @ b), (floats(rng, *left), floats(rng, *right))


@case
def index(rng):
    indices = [1, -1, slice(1, None), (..., slice(None, None, 2)), (slice(None), None, 0), [0, 2, 0], (0, 1, 2)]
    indices += [(np.array([0, 1, 1]), np.array([2, 0, 0])), (slice(1, 1),)]
    chosen = indices[rng.integers(len(indices))]
    return (lambda m, x: x[chosen]), (floats(rng, 3, 4, 5),)


@case
def reshape_and_transpose(rng):
    return (lambda m, x: x.swapaxes(0, -1).reshape(-1, 6).T.reshape((2, -1))), (floats(rng, 2, size(rng), 3),)


@case
def where(rng):
    shape = leading(rng)
    x, y, mask = (floats(rng, *broadcastable(rng, shape)) for _ in range(3))
    return (lambda m, x, y: m.where(m.constant(mask > 0), x, y) + m.where(x > y, x, 0.5)), (x, y)


@case
def concatenate(rng):
    shape = *leading(rng), 3
    axis = int(rng.integers(len(shape)))
    parts = [floats(rng, *shape[:axis], size(rng, 7), *shape[axis + 1 :]) for _ in range(rng.integers(1, 4))]
    return (lambda m, *xs: m.concatenate([*xs, xs[0]], axis - len(shape))), parts


class Ours:
    def __getattr__(self, name):
        return getattr(rb.ops, name)

    def constant(self, x):
        return np.asarray(x)


def draw(name, seed):
    return CASES[name](np.random.default_rng([seed, *name.encode()]))


def upstream(shape):
    return np.random.default_rng(1).standard_normal(shape).astype(np.float32)


def ours(function, arrays, backend):
    """The value, and each gradient of a weighted sum of it."""
    found = []

    def weighted(*tensors):
        y = function(Ours(), *tensors)
        found.append(y.run.backend.to_numpy(y.data))
        return (y * upstream(y.shape)).sum()

    before = [x.copy() for x in arrays]
    gradients = rb.value_and_grad(weighted, backend)(*arrays)[1]
    assert all(map(np.array_equal, arrays, before))
    assert [(x.shape, x.dtype) for x in gradients] == [(x.shape, x.dtype) for x in arrays]
    return [*found, *gradients]


def assert_agree(found, wanted, tolerance=1e-4):
    for a, b in zip(found, wanted, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * max(1, abs(b).max(initial=0) / 10))
