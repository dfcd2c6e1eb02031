"""The report's rows of pictures: real ones, generated ones, and those under each intervention."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fedcm_lightning.diagnostics.support import spell
from fedcm_lightning.estimands.questions import encode_setting
from fedcm_lightning.queries import pictures
from fedcm_lightning.report.content import PageSection, Picture
from fedcm_lightning.report.style import WIDTH, short
from fedcm_lightning.tables import Discrete
from fedcm_lightning.tables.pictures import as_array
from fedcm_lightning.training.images import SHOWN
from fedcm_lightning.training.trained import Trained

MOST_INTERVENTIONS, MOST_LEVELS = 10, 4
LABELS = 0.17  # of the figure's width

Strip = tuple[str, Sequence[np.ndarray]]


def generated_pictures(trained: Trained) -> list[PageSection]:
    caption = (
        "Pictures from the model, with no intervention and under each. The rows share their random numbers. A kind of "
        "picture becomes more or less common from row to row."
    )
    drawn = trained.images.models if trained.settings.images.generator.rounds else ()
    blocks = [Picture(name, _sheet([*_generated(trained, name)]), caption) for name in drawn]
    return [PageSection("pictures", "Generated pictures", blocks)] if blocks else []


def real_pictures(site: Trained) -> list[PageSection]:
    """Of one site. They are its rows."""
    (label,), blocks = site.sites, []
    for name, real in site.images.real.items():
        if observed := site.agreement.sites[label].observed[name]:
            sheet = _sheet([("real", [*as_array(real[0, :observed].numpy())])])
            blocks.append(Picture(f"{name} at {label}", sheet, f"Real pictures of {label}, as training saw them."))
    return [PageSection("real_pictures", "Real pictures", blocks)] if blocks else []


def _generated(trained: Trained, name: str) -> Iterator[Strip]:
    for do in [{}, *_interventions(trained, name)][: 1 + MOST_INTERVENTIONS]:
        encoded = encode_setting(trained.agreement, do, "do")
        _, cells = pictures.sample(trained, SHOWN, do, encoded, trained.settings.seed)
        yield f"do({spell(trained.agreement.schema, encoded)})" if do else "generated", cells[name].tolist()


def _interventions(trained: Trained, name: str) -> Iterator[dict[str, Any]]:
    """On each cause of the image, the nearest first: a few levels, or a low and a high value."""
    graph, schema = trained.agreement.graph, trained.agreement.schema
    node = graph.node_of(name)
    causes = (
        each for cause in reversed(graph.ordered(graph.ancestors(node) - {node})) for each in graph.columns(cause)
    )
    for column in (schema[cause] for cause in causes if cause not in (*schema.images, *schema.scores)):
        if isinstance(column, Discrete):
            encoded = np.linspace(0, len(column.levels) - 1, min(MOST_LEVELS, len(column.levels)))
        else:
            encoded = np.array([-1.0, 1.0])
        yield from ({column.name: value} for value in column.decode(encoded).tolist())


def _sheet(strips: Sequence[Strip]) -> Figure:
    figure = Figure((WIDTH, len(strips) * WIDTH * (1 - LABELS) / SHOWN))
    for row, (label, arrays) in enumerate(strips):
        side, height = len(arrays[0]), 1 / len(strips)
        margins = [(0, 0), (0, max(1, side // 16)), *[(0, 0)] * (arrays[0].ndim - 2)]
        strip = np.hstack([np.pad(each, margins, constant_values=255) for each in arrays])
        axes = figure.add_axes((LABELS, 1 - (row + 1) * height, 1 - LABELS, height), anchor="W")
        axes.imshow(strip, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
        axes.set_axis_off()
        figure.text(0, 1 - (row + 0.5) * height, short(label), va="center")
    return figure
