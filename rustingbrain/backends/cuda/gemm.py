"""Row-major GEMMs of strided views on column-major cuBLAS, which reads a row-major matrix as its transpose."""

from ..operands import Array
from .device import Device, Matrices


def described(x: Array) -> Matrices | None:
    """The transposes of x [..., rows, columns] as they lie, or None if cuBLAS cannot read them there."""
    *batch, (rows, row_stride), (columns, column_stride) = (
        (size, stride // x.itemsize) for size, stride in zip(x.shape, x.strides, strict=True)
    )
    batch_stride = batch[0][1] if batch else 0
    if batch_stride < 0:
        return None
    if (columns == 1 or column_stride == 1) and (rows == 1 or row_stride >= columns):
        return Matrices(x, False, max(row_stride, columns), batch_stride)
    if (rows == 1 or row_stride == 1) and (columns == 1 or column_stride >= rows):
        return Matrices(x, True, max(column_stride, rows), batch_stride)
    return None


def _operand(x: Array) -> Matrices:
    found = described(x) or described(x.copy())
    assert found
    return found


def gemm(
    device: Device, a: Array, b: Array, out: Array, add: bool = False, alpha: float = 1.0, beta: float = 1.0
) -> None:
    """out = alpha * a @ b, plus beta * out if `add`, for matrices or stacks of them.

    out is row-major, and has their type or the accumulation type.
    """
    result, (m, k), n = described(out), a.shape[-2:], b.shape[-1]
    assert result and not result.transposed and a.dtype == b.dtype
    assert (b.shape[-2], *out.shape[-2:]) == (k, m, n)
    device.gemm(
        len(out) if out.ndim == 3 else 1, n, m, k, _operand(b), _operand(a), result, beta if add else 0.0, alpha
    )
