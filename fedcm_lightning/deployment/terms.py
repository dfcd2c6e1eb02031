"""What every request tells a site about the study. None of it is a path, a class name or hardware."""

from typing import Annotated, Any

from pydantic import Field

from fedcm_lightning.federation.study import Study
from fedcm_lightning.graph import PartialGraph, agree_on_share
from fedcm_lightning.recording import query_of
from fedcm_lightning.settings import Config, Section, Settings
from fedcm_lightning.training.storage import installed_version

_OWN = {"trainer", "deployment"}  # the sections that each machine sets for itself


class Brief(Section):
    """The study as it was launched. `shared` is empty if the graph is to be discovered, and `columns` may be None."""

    name: Annotated[str, Field(pattern=r"^[0-9a-f_-]{1,64}$")]  # it names folders at the site
    release: str | None
    columns: list[str] | None
    shared: list[str]
    settings: dict[str, Any]
    types: dict[str, Any] | None
    noise_variance: float | dict[str, float] | None
    keep: float | dict[str, float] | None
    query: dict[str, Any] | None

    @classmethod
    def of(cls, name: str, config: Config, settings: Settings, partial: PartialGraph | None) -> "Brief":
        graph, federation = partial and partial.extension(), settings.federation
        nodes = agree_on_share(graph, federation.share, federation.accept_offer) if graph else ()
        return cls(
            name=name,
            release=installed_version(),
            columns=list(graph.all_columns) if graph else config["graph"]["columns"],
            shared=sorted(column for node in nodes for column in graph.columns(node)) if graph else [],
            settings=settings.model_dump(exclude=_OWN),
            types=config["dataset"].get("types"),
            noise_variance=config["dataset"]["noise_variance"],
            keep=None if graph else config["anchored"]["keep"],
            query=query_of(config),
        )

    def config(self, own: Config) -> Config:
        """The site's `own` training config, with the study's part laid over it."""
        dataset = {"types": self.types, "noise_variance": self.noise_variance, "question": self.query}
        sections = {name: self.settings[name] for name in Settings.model_fields.keys() - _OWN}
        return own | sections | {"dataset": own["dataset"] | dataset, "anchored": own["anchored"] | {"keep": self.keep}}


class Agreement(Section):
    """What the coordinator worked out from the summaries; `counts` are the pooled noisy ones of a private study."""

    graph: str
    agreed: dict[str, Any]
    counts: list[tuple[list[float], float]] = Field(default_factory=list)

    @classmethod
    def on(cls, study: Study) -> "Agreement":
        return cls(graph=study.partial.to_text(), agreed=study.to_dict())

    def study(self) -> Study:
        return Study.from_dict(PartialGraph.parse(self.graph), self.agreed)
