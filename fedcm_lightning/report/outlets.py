"""Where a report goes: one HTML page, and W&B."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from lightning.pytorch.loggers import WandbLogger
from matplotlib.figure import Figure

from fedcm_lightning.report.content import Bullets, Equation, PageSection, Picture, Table
from fedcm_lightning.report.typesetting import typeset

MOST_FIGURES = 64


def page_writer(title: str | None, overview: Mapping[str, str]) -> Callable[[Sequence[PageSection], Path], object]:
    """Writes sections to a path. A figure that several pages share is drawn once."""
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["data_uri"] = lru_cache(MOST_FIGURES)(_data_uri)
    environment.filters["typeset"] = typeset
    environment.tests["equation"] = lambda block: isinstance(block, Equation)
    page = environment.get_template("page.html")
    heading = {"title": title or "FeDCM run report", "overview": overview}
    return lambda sections, path: path.write_text(page.render(heading, sections=sections), "utf-8")


def _data_uri(figure: Figure) -> str:
    drawn = io.BytesIO()
    figure.savefig(drawn, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode()


def send_to_wandb(sections: Sequence[PageSection], logger: WandbLogger) -> None:
    import wandb  # slow to import

    media: dict[str, Any] = {}
    for section in sections:
        texts = []
        for block in section.blocks:
            if isinstance(block, Picture):
                media[f"report/{section.key}/{block.title}"] = wandb.Image(block.figure, caption=block.caption)
            elif isinstance(block, Table):
                header, rows = block.shown()
                media[f"report/{section.key}/{block.title}"] = wandb.Table([*header], rows)
            else:
                texts += [[line] for line in (block.lines if isinstance(block, Bullets) else [block.text])]
        if texts:
            media[f"report/{section.key}/text"] = wandb.Table(["text"], texts)
    logger.experiment.log(media)
