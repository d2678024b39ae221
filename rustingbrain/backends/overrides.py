"""Keeps the tuned kernels' shortcuts from bypassing a kernel that was replaced.

A kernel is replaced by a user's subclass, or by its portable twin when it fails verification. Either way the
replacement is called with the arguments that `Backend` documents, and no others.
"""

from collections.abc import Callable
from typing import Any


def runs(owner: Any, *functions: Callable[..., Any]) -> bool:
    """Whether the owner's methods of these names are these very functions. A fused kernel asks before it inlines."""
    for function in functions:
        method = getattr(getattr(owner, function.__name__), "__func__", None)
        checker, checked = getattr(method, "checks", (None, None))
        if checker is method:
            method = checked
        if method is function:
            continue
        # A guard stands for the tuned kernel inside it, but not in a decorator that has copied its attributes.
        if getattr(method, "guards", None) != (method, function) or owner.gives_way(function.__name__):
            return False
    return True


def can_overwrite[Kernel: Callable[..., Any]](kernel: Kernel) -> Kernel:
    """Declares that a backward kernel takes `overwrite=True`, and then writes its weight gradients instead of adding.

    It must write every element, since the arrays hold what the last step left.
    """
    kernel.can_overwrite = True  # type: ignore[attr-defined]
    return kernel


def overwrites(kernel: Callable[..., Any]) -> bool:
    return getattr(kernel, "can_overwrite", False)


def undeclared_methods(instance: object, attribute: str) -> set[str]:
    """The methods that no promise such as `replayable = True` covers.

    A class that sets the attribute speaks for its own methods and for those that it inherits. It cannot speak for a
    subclass's, or for a function set on the instance, so an empty subclass keeps the promise and an override does not.
    """
    names = {name for name, value in vars(instance).items() if callable(value)}
    for cls in type(instance).__mro__[:-1]:
        if vars(cls).get(attribute):
            break
        names |= {name for name in vars(cls) if callable(getattr(cls, name, None))}
    return names
