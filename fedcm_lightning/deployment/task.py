"""What every request tells a site about the study. None of it is a path or hardware."""

from typing import Annotated, Any

from pydantic import Field

from fedcm_lightning.graph import PartialGraph, agree_on_share
from fedcm_lightning.settings import Config, Section, Settings
from fedcm_lightning.storage.format import installed_version

_DATASET = ("types", "noise_variance", "cluster", "weights")


class Task(Section):
    """The study as it was launched. `shared` is empty if the graph is to be discovered, and `columns` may be None."""

    name: Annotated[str, Field(pattern=r"^[0-9a-f_-]{1,64}$")]  # it names folders at the site
    release: str | None
    columns: list[str] | None
    shared: list[str]
    settings: dict[str, Any]
    dataset: dict[str, Any]
    discovers: bool
    keep: float | dict[str, float] | None

    @classmethod
    def of(cls, name: str, settings: Settings, partial: PartialGraph | None) -> "Task":
        graph, federation = partial and partial.extension(), settings.federation
        nodes = agree_on_share(graph, federation.share, federation.accept_offer) if graph else ()
        return cls(
            name=name,
            release=installed_version(),
            columns=list(graph.all_columns) if graph else settings.graph.columns,
            shared=sorted(column for node in nodes for column in graph.columns(node)) if graph else [],
            settings=settings.model_dump(include=Settings.TRAINING),
            dataset=settings.dataset.model_dump(include={*_DATASET}),
            discovers=graph is None,
            keep=settings.anchored.get("keep"),
        )

    def config(self, own: Config) -> Config:
        """The site's `own` training config, with the study's part laid over it."""
        return own | {
            **{name: self.settings[name] for name in sorted(Settings.TRAINING)},
            "graph": {"discover": self.discovers, "columns": self.columns if self.discovers else None},
            "dataset": own["dataset"] | {name: self.dataset[name] for name in _DATASET},
            "anchored": own["anchored"] | {"keep": self.keep},
        }
