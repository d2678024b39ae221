"""A training step's large GEMMs, for which the tuner chooses among cuBLASLt's proposals.

On an H200 the first proposal was up to 21% slower than the best.
"""

from functools import partial

import numpy as np

from ..base import NumpyBackend
from ..operands import BFLOAT16, E4M3, FLOAT32, Array, DType, Float8, Scale, Slot
from .cublaslt import Layout, Problem, is_aligned
from .device import KernelError, Matrices
from .gemm import described, gemm
from .launch import TritonBackend
from .tuner import MAX_UNTIMED_ROWS, Sample, random_array

SAMPLE_SHAPE = 48, 32, 64
"""m, n and k."""


def tuned_gemm(backend: TritonBackend, a: Array, b: Array, out: Array, add: bool = False) -> None:
    """out = a @ b, plus what it held if `add`. Other shapes than a training step's come and go, and are not tuned."""
    (m, k), n = a.shape, b.shape[1]
    worth_tuning = backend.in_fixed_step and a.dtype == BFLOAT16 and min(m, n, k) > MAX_UNTIMED_ROWS
    if not worth_tuning or (problem := _problem(a, b, out)) is None:
        gemm(backend.device, a, b, out, add)
        return

    def run(proposal: int | None, a: Array, b: Array, out: Array, as_stored: bool = False) -> Array:
        if as_stored:  # the tuner's sample arrives contiguous
            a, b = (a.T if problem.transpose_b else a), (b.T if problem.transpose_a else b)
        if proposal is None:
            gemm(backend.device, a, b, out, add)
        else:
            own_problem = _problem(a, b, out)
            assert own_problem
            backend.cublaslt.matmul(own_problem, proposal, b, a, out, add)
        return out

    def sample() -> Sample:
        m, n, k = SAMPLE_SHAPE
        a, b, earlier = random_array(BFLOAT16, m, k), random_array(BFLOAT16, k, n), random_array(out.dtype, m, n)
        wanted = a.astype(FLOAT32) @ b.astype(FLOAT32) + (earlier.astype(FLOAT32) if add else 0)
        a, b = (a.T.copy() if problem.transpose_b else a), (b.T.copy() if problem.transpose_a else b)
        return Sample((a, b, earlier, True), (wanted,))

    configs = {"cuBLAS": partial(run, None)}
    configs |= {f"proposal {i}": partial(run, i) for i in range(backend.cublaslt.count_proposals(problem))}
    timed = partial(_timed, backend, add, out, a, b)
    backend.tuner.choose(_name(problem, add), m, configs, sample, timed)(a, b, out)


def float8_matmul(backend: TritonBackend, a: Float8, b: Float8, out: Array, add: bool) -> None:
    def problem_of(a_codes: Array, b_codes: Array, out: Array) -> Problem:
        layouts = _layout(b_codes, b.scale.dtype), _layout(a_codes, a.scale.dtype), _layout(out, out.dtype)
        # The shorter accumulator is for the forward only: a weight's gradient sums over all of the batch's tokens.
        return Problem(*layouts, True, False, fast_accumulation=a.scale.dtype == E4M3)

    def run(proposal: int, a_codes: Array, a_slot: Array, b_codes: Array, b_slot: Array, out: Array) -> Array:
        backend.cublaslt.matmul(
            problem_of(a_codes, b_codes, out), proposal, b_codes, a_codes, out, add, (b_slot, a_slot)
        )
        return out

    def sample() -> Sample:
        (m, n, k), host = SAMPLE_SHAPE, NumpyBackend()
        left, right = (
            host.to_float8(random_array(FLOAT32, rows, k), Scale(np.full(len(Slot), scale, FLOAT32), x.scale.dtype))
            for rows, scale, x in ((m, 0.5, a), (n, 0.125, b))
        )
        earlier = random_array(out.dtype, m, n)
        wanted = earlier.copy()
        host.float8_matmul(left, right, wanted, add)
        return Sample((left.codes, left.scale.slot, right.codes, right.scale.slot, earlier), (wanted,))

    problem, operands = problem_of(a.codes, b.codes, out), (a.codes, a.scale.slot, b.codes, b.scale.slot)
    n_proposals = backend.cublaslt.count_proposals(problem, (b.scale.slot, a.scale.slot))
    if not n_proposals:
        raise KernelError(f"cuBLASLt has no algorithm for {_name(problem, add)}")
    configs = {f"proposal {i}": partial(run, i) for i in range(n_proposals)}
    timed = partial(_timed, backend, add, out, *operands)
    backend.tuner.choose(_name(problem, add), len(out), configs, sample, timed)(*operands, out)


def _timed(backend: TritonBackend, add: bool, out: Array, *operands: Array) -> tuple[Array, ...]:
    """A result that is about to be overwritten can serve for the trials."""
    return *operands, backend.zeros(out.shape, out.dtype) if add else out


def _layout(x: Array, dtype: DType) -> Layout:
    """Of a row-major matrix, which cuBLASLt sees as its transpose."""
    return Layout(dtype, x.shape[1], len(x), x.shape[1])


def _problem(a: Array, b: Array, out: Array) -> Problem | None:
    """Column-major, so out.T = b.T @ a.T. None unless all three are aligned."""
    found: list[Matrices] = [x for x in map(described, (b, a, out)) if x and is_aligned(x)]
    if len(found) < 3:
        return None
    first, second, result = (
        _layout(x.array.T if x.transposed else x.array, x.array.dtype)._replace(leading=x.leading) for x in found
    )
    return Problem(first, second, result, found[0].transposed, found[1].transposed)


def _name(problem: Problem, add: bool) -> str:
    operands = (f"{x.dtype} {x.rows}x{x.columns}/{x.leading}" for x in (problem.a, problem.b, problem.c))
    transposes = "".join("T" if flag else "N" for flag in (problem.transpose_a, problem.transpose_b))
    return f"gemm, {transposes}{' adding' if add else ''}, {', '.join(operands)}"
