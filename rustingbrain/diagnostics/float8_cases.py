"""The kernel cases of precision="float8".

A code moves by an eighth when its value crosses a midpoint, so a kernel that computes in bfloat16 and writes codes
cannot be held to float64 directly. It is held to the same backend's two-pass result, which other cases check.
"""

from typing import Any

import numpy as np

from ..backends import Backend
from ..backends.operands import E4M3, E5M2, FLOAT32, DType, Float8, Heads, NormRope, Scale
from .cases import case, forward_only, rope_table
from .rig import Rig


def _scale(rig: Rig, dtype: DType, scale: float = 2.0**-5) -> Scale:
    return Scale(rig.backend.asarray([scale, 0, 0, 1], FLOAT32), dtype)


def _values(rig: Rig, x: Float8) -> dict[str, np.ndarray]:
    def host(array: Any) -> np.ndarray:
        return rig.backend.to_numpy(array).astype(np.float64)

    layouts = dict(values=x, transposed=x.T)
    found = {name: host(rig.backend.from_float8(codes, FLOAT32)) for name, codes in layouts.items()}
    return found | {"slot": host(x.scale.slot)}


def _to_float8(rig: Rig, rows: int, width: int, gradient: bool, spread: float = 1.0) -> None:
    x = rig.array("x", rows, width, std=spread)
    rig.results |= _values(rig, rig.backend.to_float8(x, _scale(rig, E5M2 if gradient else E4M3)))


def _float8_matmul(rig: Rig, rows: int, n_in: int, n_out: int) -> None:
    """The three matmuls of a Dense layer."""
    backend = rig.backend
    x = backend.to_float8(rig.array("x", rows, n_in), _scale(rig, E4M3))
    weight = backend.to_float8(rig.array("weight", n_out, n_in), _scale(rig, E4M3, 2.0**-3))
    dy = backend.to_float8(rig.array("dy", rows, n_out), _scale(rig, E5M2, 2.0**-9))
    y, dx = backend.empty((rows, n_out), rig.run.dtype), backend.empty((rows, n_in), rig.run.dtype)
    dweight = rig.array("dweight", n_out, n_in, wide=True)
    backend.float8_matmul(x, weight, y, False)
    backend.float8_matmul(dy, weight.T, dx, False)
    backend.float8_matmul(dy.T, x.T, dweight, True)
    rig.keep(y=y, dx=dx, dweight=dweight)


def _update_scales(rig: Rig, n: int) -> None:
    slots = np.exp(rig.rng.normal(0, 2, (n, 4)))
    slots[::3, 1], slots[1::5, 1], slots[2::7, 1:3] = np.nan, np.inf, 0
    slots[:, 3] = 2.0**-8
    slots = rig.backend.asarray(slots, FLOAT32)
    rig.backend.update_scales(slots)
    rig.results["log slots"] = np.log2(rig.backend.to_numpy(slots).astype(np.float64) + 1e-30)


def _compare_fused(rig: Rig, name: str, dtype: DType, operands: Any) -> None:
    """operands() gives fresh ones. Codes count by how far they lie from the two-pass result, relative to its size."""
    backend, decoded = rig.backend, []
    for kernel in (getattr(Backend, name), getattr(type(backend), name)):
        given = operands()
        results = kernel(backend, *given, _scale(rig, dtype))
        results = results if isinstance(results, tuple) else (results,)
        decoded += [_values(rig, x) for x in results if isinstance(x, Float8)]
    members = [x for value in (*given, *results) for x in (value if isinstance(value, tuple) else [value])]
    rig.keep(**{f"array {i}": x for i, x in enumerate(members) if hasattr(x, "strides")})
    for part, wanted in decoded[0].items():
        rig.results[part] = 1 + (decoded[1][part] - wanted) / np.sqrt(np.square(wanted).mean())


def _rms_norm_float8(rig: Rig, rows: int, width: int, branch: bool) -> None:
    def operands() -> tuple[Any, ...]:
        x, gain = rig.array("x", rows, width), rig.array("gain", width, wide=True)
        return x, rig.array("branch", rows, width) if branch else None, gain, 0.1

    _compare_fused(rig, "rms_norm_float8", E4M3, operands)


def _rms_norm_backward_float8(rig: Rig, rows: int, width: int, branch: bool) -> None:
    def operands() -> tuple[Any, ...]:
        dy, dtotal, total = (rig.array(name, rows, width) for name in ("dy", "dtotal", "total"))
        gain, dgain = (rig.array(name, width, wide=True) for name in ("gain", "dgain"))
        return dy, dtotal if branch else None, total, rig.array("scale", rows, wide=True), gain, dgain

    _compare_fused(rig, "rms_norm_backward_float8", E5M2, operands)


def _swiglu_float8(rig: Rig, rows: int, hidden: int, backward: bool) -> None:
    dy, gate_up = rig.array("dy", rows, hidden), rig.array("gate_up", rows, 2 * hidden, std=2.0)
    if backward:
        _compare_fused(rig, "swiglu_backward_float8", E5M2, lambda: (dy, gate_up))
    else:
        _compare_fused(rig, "swiglu_float8", E4M3, lambda: (gate_up,))


def _norm_rope_backward_float8(rig: Rig, rows: int, heads: Heads, norm: bool) -> None:
    positions, table = rig.indices(rig.rng.integers(7, size=rows)), rope_table(rig, 7, heads)

    def operands() -> tuple[Any, ...]:
        dqkv = rig.array("dqkv", rows, heads.width)
        if not norm:
            return dqkv, None, NormRope(heads, positions, table), (None, None, None)
        q, k, dq, dk = (rig.array(name, heads.head_dim, wide=True) for name in ("q", "k", "dq", "dk"))
        kept = rig.array("kept", rows, heads.q_width + heads.kv_width)
        dbias = rig.array("dbias", heads.width, wide=True)
        return dqkv, kept, NormRope(heads, positions, table, None, (q, k), 0.1), (dbias, dq, dk)

    _compare_fused(rig, "norm_rope_backward_float8", E5M2, operands)


FLOAT8_CASES = forward_only(
    case(_to_float8, 1, 16, gradient=False),
    case(_to_float8, 67, 80, gradient=False, spread=20.0),
    case(_to_float8, 128, 64, gradient=False, spread=1e-4),
    case(_to_float8, 67, 80, gradient=True, spread=1000.0),
    *(case(_float8_matmul, *sizes) for sizes in [(1, 16, 16), (67, 80, 48)]),
    *(case(_update_scales, n) for n in (1, 131)),
    *(case(run, 1, 16, branch=False) for run in (_rms_norm_float8, _rms_norm_backward_float8)),
    *(case(run, 67, 272, branch=True) for run in (_rms_norm_float8, _rms_norm_backward_float8)),
    *(case(_swiglu_float8, 67, 80, backward=x) for x in (False, True)),
    case(_norm_rope_backward_float8, 37, Heads(2, 1, 12), norm=False),
    case(_norm_rope_backward_float8, 67, Heads(2, 1, 128), norm=True),
)
