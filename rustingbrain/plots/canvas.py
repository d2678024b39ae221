"""Where pictures are drawn. Figures are made without pyplot, so they need no screen and leak no global state."""

from typing import Any

from ..extras import install_line


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError(f"Pictures need Matplotlib. Run: {install_line('plots')}") from None
    return Figure((width, height), layout="constrained")


def panels(count: int, columns: int = 3) -> list[Any]:
    """So many axes in a new figure, to pass as `ax`. Save them with `axes[0].figure.savefig(path)`."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = new_figure(4.6 * columns, 3.8 * rows)
    return [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def axes_for(ax: Any, title: str, **labels: str) -> Any:
    ax = ax or panels(1)[0]
    ax.set(title=title, **labels)
    return ax
