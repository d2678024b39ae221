"""GEMMs through cuBLASLt, which proposes several algorithms for a shape and is the only way to multiply in FP8."""

import weakref
from typing import Any, NamedTuple

import numpy as np

from ..operands import FLOAT32, Array, DType
from .device import COMPUTE_TYPES, DATA_TYPES, WORKSPACE_BYTES, Device, Matrices

MAX_PROPOSALS = 8
ALIGNMENT = 16
"""In bytes: what every address and leading dimension is a multiple of."""
ZERO_AND_ONE = np.array([0, 1], np.float32)
"""alpha and beta are passed by address."""


class Layout(NamedTuple):
    """A column-major matrix as it is stored."""

    dtype: DType
    rows: int
    columns: int
    leading: int


class Problem(NamedTuple):
    """c = op(a) @ op(b): all that cuBLASLt's choice of algorithm depends on."""

    a: Layout
    b: Layout
    c: Layout
    transpose_a: bool
    transpose_b: bool
    fast_accumulation: bool = False
    """For FP8: partial sums stay in the tensor cores' shorter accumulator."""


class Plan(NamedTuple):
    descriptor: int
    layouts: tuple[int, ...]
    proposals: np.ndarray
    """cuBLASLt's heuristic results, likeliest first. Each starts with its algorithm."""


def is_aligned(x: Matrices) -> bool:
    return x.array.data.ptr % ALIGNMENT == 0 and x.leading * x.array.itemsize % ALIGNMENT == 0


class CublasLt:
    """Shares the device's stream, and so also its workspace."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lt, self._handle = device.open_cublaslt()
        self._plans: dict[Problem, Plan] = {}
        weakref.finalize(self, _destroy, self._lt, self._plans).atexit = False

    def count_proposals(self, problem: Problem, scales: tuple[Array, ...] = ()) -> int:
        return len(self._plan(problem, scales).proposals)

    def matmul(
        self, problem: Problem, proposal: int, a: Array, b: Array, c: Array, add: bool, scales: tuple[Array, ...] = ()
    ) -> None:
        """c = op(a) @ op(b), plus what c held if `add`. FP8 operands come with the float32 `scales` of a and b.

        Where there are fewer proposals, the last one runs.
        """
        plan, device = self._plan(problem, scales), self._device
        if not len(plan.proposals):
            raise RuntimeError(f"cuBLASLt has no algorithm for {problem}")
        self._set_scales(plan.descriptor, scales)
        algorithm = plan.proposals[min(proposal, len(plan.proposals) - 1) :].ctypes.data
        a_layout, b_layout, c_layout = plan.layouts
        one = ZERO_AND_ONE[1:].ctypes.data
        beta = one if add else ZERO_AND_ONE.ctypes.data
        inputs = one, a.data.ptr, a_layout, b.data.ptr, b_layout, beta, c.data.ptr, c_layout
        workspace = device.workspace.data.ptr, WORKSPACE_BYTES
        self._lt.matmul(
            self._handle, plan.descriptor, *inputs, c.data.ptr, c_layout, algorithm, *workspace, device.stream.ptr
        )
        device.n_launches += 1

    def _plan(self, problem: Problem, scales: tuple[Array, ...]) -> Plan:
        if problem in self._plans:
            return self._plans[problem]
        lt = self._lt
        descriptor = lt.matmul_desc_create(COMPUTE_TYPES[FLOAT32], DATA_TYPES[FLOAT32])
        self._set(descriptor, lt.MatmulDescAttribute.TRANSA, np.int32(problem.transpose_a))
        self._set(descriptor, lt.MatmulDescAttribute.TRANSB, np.int32(problem.transpose_b))
        if problem.fast_accumulation:
            self._set(descriptor, lt.MatmulDescAttribute.FAST_ACCUM, np.int8(1))
        self._set_scales(descriptor, scales)
        layouts = tuple(
            lt.matrix_layout_create(DATA_TYPES[x.dtype], x.rows, x.columns, x.leading)
            for x in (problem.a, problem.b, problem.c)
        )
        plan = self._plans[problem] = Plan(descriptor, layouts, self._proposals(descriptor, layouts))
        return plan

    def _proposals(self, descriptor: int, layouts: tuple[int, ...]) -> np.ndarray:
        lt, names = self._lt, self._lt.MatmulPreferenceAttribute
        wishes: dict[int, np.generic] = {
            names.MAX_WORKSPACE_BYTES: np.uint64(WORKSPACE_BYTES),
            # The partial sums of a split inner axis stay in float32.
            names.REDUCTION_SCHEME_MASK: np.uint32(lt.ReductionScheme.COMPUTE_TYPE),
            names.MIN_ALIGNMENT_A_BYTES: np.uint32(ALIGNMENT),
            names.MIN_ALIGNMENT_B_BYTES: np.uint32(ALIGNMENT),
            names.MIN_ALIGNMENT_C_BYTES: np.uint32(ALIGNMENT),
            names.MIN_ALIGNMENT_D_BYTES: np.uint32(ALIGNMENT),
        }
        found = np.zeros(MAX_PROPOSALS, lt.matmul_heuristic_result_dtype)
        count = np.zeros(1, np.int32)
        preference = lt.matmul_preference_create()
        try:
            for name, wish in wishes.items():
                value = np.array([wish])
                lt.matmul_preference_set_attribute(preference, name, value.ctypes.data, value.nbytes)
            results = len(found), found.ctypes.data, count.ctypes.data
            lt.matmul_algo_get_heuristic(self._handle, descriptor, *layouts, layouts[-1], preference, *results)
        except lt.cuBLASLtError:  # CUBLAS_STATUS_NOT_SUPPORTED is its way to propose none
            count[0] = 0
        finally:
            lt.matmul_preference_destroy(preference)
        found = found[: count[0]]
        return found[found["state"] == 0]

    def _set_scales(self, descriptor: int, scales: tuple[Array, ...]) -> None:
        """A call reads the descriptor at once, also during capture, so one serves every layer of its shape."""
        names = self._lt.MatmulDescAttribute
        for name, scale in zip((names.A_SCALE_POINTER, names.B_SCALE_POINTER), scales, strict=False):
            self._set(descriptor, name, np.intp(scale.data.ptr))

    def _set(self, descriptor: int, name: int, scalar: np.generic) -> None:
        value = np.array([scalar])
        self._lt.matmul_desc_set_attribute(descriptor, name, value.ctypes.data, value.nbytes)


def _destroy(lt: Any, plans: dict[Problem, Plan]) -> None:
    for plan in plans.values():
        lt.matmul_desc_destroy(plan.descriptor)
        for layout in plan.layouts:
            lt.matrix_layout_destroy(layout)
