"""From the sites' summaries to the study that they train, in a simulation and at a coordinator alike."""

from collections.abc import Callable, Mapping

import anchored
from fedcm_lightning.data import Numeric, SiteSummary, check
from fedcm_lightning.data.declared import image_columns
from fedcm_lightning.data.synthetic import front_door_example
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.federation.study import Study, agree_on_study
from fedcm_lightning.graph import PartialGraph, agree_on_share
from fedcm_lightning.privacy.plan import Plan
from fedcm_lightning.privacy.summary import require_coverable
from fedcm_lightning.settings import Config, Settings
from fedcm_lightning.training.discovery import graph_of, unheeded_advice
from fedcm_lightning.training.sources import configured_graph

Say = Callable[[str], None]


def checked_graph(config: Config, settings: Settings) -> PartialGraph | None:
    """The stated graph, after the checks that need no table. None if it is to be discovered."""
    if (graph := configured_graph(config)) is not None:
        agree_on_share(graph.extension(), settings.federation.share, settings.federation.accept_offer)
    _require_images_can_train(config, settings, graph)
    require_coverable(config, settings, graph.all_columns if graph else None)
    return graph


def _require_images_can_train(config: Config, settings: Settings, graph: PartialGraph | None) -> None:
    if not (images := image_columns(config["dataset"].get("types"))):
        return
    obstacles = {
        "a graph that is discovered or has undirected edges": graph is None or graph.undirected_edges,
        "privacy.epsilon": settings.privacy.epsilon is not None,
        "sites on their own machines": settings.federation.engine == "flare" or settings.deployment.kit is not None,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ConfigError(f'"{images[0]}" is an image, and images can\'t be trained with {obstacle}.')


def known_types(config: Config) -> Config | None:
    """`dataset.types`, with the levels of a built-in discrete model: they are known without any row."""
    dataset, graph = config["dataset"], configured_graph(config)
    if graph is None or dataset["name"] not in ("example", "discrete"):
        return dataset.get("types")
    if dataset["name"] == "example":
        sizes = {name: table.shape[-1] for name, table in front_door_example().tables.items()}
    else:
        sizes = dataset["levels"] or {}
    types = {
        name: "binary" if sizes.get(name, 2) == 2 else {"type": "categorical", "levels": list(range(sizes[name]))}
        for name in graph.all_columns
    }
    return types | (dataset["types"] or {})


def settle(
    config: Config,
    settings: Settings,
    graph: PartialGraph | anchored.Result,
    summaries: Mapping[str, SiteSummary],
    say: Say,
) -> tuple[Study, list[str]]:
    """The study on a stated or a discovered `graph`, and its warnings."""
    types, noise = config["dataset"].get("types"), config["dataset"]["noise_variance"]
    if isinstance(graph, PartialGraph):
        kinds = settings.images.kinds if settings.images else 0
        study = agree_on_study(graph, summaries, settings.federation, types, noise, kinds)
        notes = unheeded_advice(config, graph)
    else:
        partial, notes = graph_of(config, graph), [f"Discovery: {each}" for each in graph.warnings]
        say(f"Discovered, with an error variance of {graph.error_variance:.3g}:\n{graph.to_text()}")
        study = agree_on_study(partial, summaries, settings.federation, types)
        if noise != 0:
            found = {str(name): each for name, each in graph.noise_variance.items()}
            variances = {name: each for name, each in found.items() if isinstance(study.schema[name], Numeric)}
            study = agree_on_study(partial, summaries, settings.federation, types, variances)
    # The check's tests would take the privacy noise for disagreements.
    notes += _check(study, summaries, say) if settings.privacy.epsilon is None else Plan.of(study, settings).notes
    shared = [node for node in study.graph.nodes if study.graph.columns(node)[0] in study.shared]
    say(f"Shared mechanisms: {', '.join(shared) or 'none'}.")
    return study, notes


def _check(study: Study, summaries: Mapping[str, SiteSummary], say: Say) -> list[str]:
    checked = check(summaries, study.schema)
    say(str(checked))
    missing = (
        f"{checked.missing_cells:,} cells are missing. They are taken to be missing at random, and all "
        f"{checked.rows:,} rows are used."
    )
    return [missing] * bool(checked.missing_cells) + checked.flags
