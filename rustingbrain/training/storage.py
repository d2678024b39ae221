"""Moves a model's trainable parameters into flat buffers."""

from ..backends.operands import Array, Flat, Weight, accumulation_dtype
from ..nn import Model, Parameter
from .layout import Layout


class FlatStorage:
    def __init__(self, model: Model, layout: Layout) -> None:
        self.model, self._starts = model, layout.starts
        if not layout.size:
            raise ValueError("The model has no trainable parameter.")
        values, gradients = (model.backend.zeros((layout.size,), accumulation_dtype(model.dtype)) for _ in range(2))
        self.flat = Flat(values, gradients, model.backend.rounded(values, model.dtype), layout.n_decayed)
        self.gradients = {parameter: self._view(gradients, parameter) for parameter in self._starts}
        self._token = object()
        self.attach()

    def _view(self, buffer: Array, parameter: Parameter) -> Array:
        start = self._starts[parameter]
        return buffer[start : start + parameter.size].reshape(parameter.shape)

    def attach(self) -> bool:
        """Make the parameters views of these buffers, and say if they lay elsewhere, as with another trainer."""
        if self.model.storage is self._token:
            return False
        flat = self.flat
        for parameter in self._starts:
            value = self._view(flat.values, parameter)
            value[...] = parameter.value
            narrow = flat.rounded is not None and parameter.is_matrix
            parameter.weight = Weight(value, self._view(flat.rounded, parameter) if narrow else None)
        if flat.rounded is not None:
            flat.rounded[...] = flat.values
        self.model.storage = self._token
        return True

    def mark_updated(self) -> None:
        for parameter in self._starts:
            parameter.weight.layouts.clear()
