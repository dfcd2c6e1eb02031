"""The look that the figures share. Draw and save them inside `styled()`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, INK, GREY, PALE = "#2563a8", "#d9741a", "#1f2933", "#7b8794", "#bcd3ec"
WIDTH = 9.6  # inches

_STYLE = {
    "text.parse_math": False,  # a $ in a name is a $
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser has fonts for scripts that matplotlib lacks
    "svg.hashsalt": "fedcm",
    "font.size": 8.5,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def short(label: object, most: int = 24) -> str:
    """A label that fits a figure, on one line.

    >>> short("blood\\npressure at rest", most=15)
    'blood pressure…'
    """
    text = "".join(each if each.isprintable() else " " for each in str(label))
    return text if len(text) <= most else text[: most - 1] + "…"


def panels(count: int, across: int = 4) -> tuple[Figure, list[Axes]]:
    """A grid with fixed margins: matplotlib's own layout takes longer than the drawing."""
    down, high = -(-count // across), 1.9
    figure, axes = Figure((WIDTH, down * high)), []
    for index in range(count):
        row, column = divmod(index, across)
        left, bottom = column / across + 0.55 / WIDTH, (down - 1 - row + 0.45 / high) / down
        axes.append(figure.add_axes((left, bottom, 1 / across - 0.7 / WIDTH, (1 - 0.78 / high) / down)))
        axes[-1].locator_params(nbins=3)
    return figure, axes
