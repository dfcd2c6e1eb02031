"""What every request tells a site about the study. None of it is a path or hardware."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from fedcm_lightning.config.section import Config, Section
from fedcm_lightning.config.settings import Query, Settings
from fedcm_lightning.data.sources import stated_graph
from fedcm_lightning.errors import PolicyError
from fedcm_lightning.graph import PartialGraph, agree_on_share

_DATASET = ("types", "noise_variance", "cluster", "weights")
_IF_SET = (  # a task without them keeps its digest
    *("measured_at", "missingness", "randomised", "nested", "as_is"),
    *("where", "derive", "counts", "negative_controls", "unit", "time", "stop", "period", "time_unit"),
)


class Task(Section):
    """The study as it was launched. For a graph to be discovered, `shared` is empty and `columns` may be None."""

    name: Annotated[str, Field(pattern=r"^[0-9a-f_-]{1,64}$")]  # it names folders at the site
    sites: list[str]
    graph: str | None
    columns: list[str] | None
    shared: list[str]
    settings: dict[str, Any]
    dataset: dict[str, Any]
    anchored: dict[str, Any]

    @classmethod
    def of(cls, name: str, sites: Sequence[str], settings: Settings, partial: PartialGraph | None) -> "Task":
        graph, federation = partial and partial.extension(), settings.federation
        stated = stated_graph(settings) if settings.dataset.unit else partial  # with its lags
        nodes = agree_on_share(graph, federation.share, federation.accept_offer) if graph else ()
        return cls(
            name=name,
            sites=[*sites],
            graph=stated.to_text() if stated else None,
            columns=list(graph.all_columns) if graph else settings.graph.columns,
            shared=sorted(column for node in nodes for column in graph.columns(node)) if graph else [],
            settings=settings.model_dump(include=Settings.TRAINING, exclude={"privacy": {"smallest_count"}}),
            dataset=settings.dataset.model_dump(include={*_DATASET})
            | settings.dataset.model_dump(include={*_IF_SET}, exclude_none=True),
            anchored=settings.anchored,
        )

    def config(self, own: Config) -> Config:
        """The site's `own` training config, with the study's part laid over it.

        What the site asks its own run folder goes nowhere, so that has no smallest count.
        """
        discovers = self.graph is None
        return own | {
            **{name: self.settings[name] for name in sorted(Settings.TRAINING)},
            "privacy": self.settings["privacy"] | {"smallest_count": 1},
            "graph": {"edges": self.graph, "discover": discovers, "columns": self.columns if discovers else None},
            "dataset": own["dataset"] | {name: self.dataset.get(name) for name in (*_DATASET, *_IF_SET)},
            "anchored": self.anchored,
        }


def told(query: Query | None) -> Config | None:
    """A launch's query as the sites get it."""
    return query.arguments | dict.fromkeys(query.arguments.keys() & Query.FILES, True) if query else None


def heard(stated: Config | None) -> Query | None:
    if stated and any(stated.get(key) not in (None, True) for key in Query.FILES):
        raise PolicyError("it opens no file that a message names")
    return Query(**stated) if stated else None
