"""The sections of a report. Each is one function, and `sections` lists them in order."""

from collections.abc import Mapping, Sequence

from tqdm import tqdm

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.diagnostics.cohort import Counted
from fedcm_lightning.errors import some
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.findings import Finding, released
from fedcm_lightning.models.structure import conditionals_for
from fedcm_lightning.models.variables import variables_for
from fedcm_lightning.privacy.plan import Plan
from fedcm_lightning.report import figures, tables
from fedcm_lightning.report.content import Block, PageSection, Picture, Table, Text, number
from fedcm_lightning.report.drawing import draw_graph
from fedcm_lightning.report.effect_sections import ROUNDED, effect_sections
from fedcm_lightning.report.fit import GoodnessOfFit
from fedcm_lightning.report.methods import SOFTWARE
from fedcm_lightning.report.review import Review
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.trained import Record

MOST_PANELS, MOST_NAMES = 16, 12


def sections(
    settings: Settings,
    history: Sequence[Record],
    notes: Sequence[Finding],
    reviews: Mapping[str, Review],
    fit: GoodnessOfFit,
    removed: Counted | None,
) -> list[PageSection]:
    agreement = fit.agreement
    return [
        _warnings(notes, [each.effect for each in reviews.values()]),
        *(section for key, each in reviews.items() for section in effect_sections(agreement, settings, each, key)),
        *([_eligibility(removed, settings)] if removed else []),
        graph_section(agreement),
        _data(agreement),
        _traffic(agreement, settings, history),
        *([_distributions(fit)] if fit.distances else []),
        *([_training(history)] if history else []),
    ]


def overview(agreement: Agreement, settings: Settings) -> dict[str, str]:
    return {
        "sites": f"{len(agreement.sites):,}",
        "rows": f"{agreement.rows:,}",
        "columns": f"{len(agreement.schema):,}",
        "shared columns": f"{len(agreement.shared):,}",
        "objective": settings.objective.name,
        "seed": str(settings.seed),
        "software": SOFTWARE,
    }


def _warnings(notes: Sequence[Finding], effects: Sequence[Effect]) -> PageSection:
    every = released([*notes, *(note for effect in effects for note in effect.warnings)])
    quiet = Text(
        "The checks found nothing. They can't confirm the graph: some of what it assumes leaves no trace in data."
    )
    return PageSection("warnings", "Warnings", [Text(str(note), "warning") for note in every] or [quiet])


def _eligibility(removed: Counted, settings: Settings) -> PageSection:
    table = Table.of("people whom each criterion removed", tables.attrition(removed, settings.dataset))
    return PageSection("eligibility", "Eligibility", [table, Text(ROUNDED, "note")])


def graph_section(agreement: Agreement) -> PageSection:
    graph = agreement.graph
    shared = {node for node in graph.nodes if graph.columns(node)[0] in agreement.shared}
    rows = [(_names(nodes), "shared" if nodes[0] in shared else "local") for nodes in graph.c_components]
    components = Table("what the sites learn together", ("variables", "their model is"), rows)
    return PageSection("graph", "Graph", [draw_graph(agreement.partial, shared), components])


def _data(agreement: Agreement) -> PageSection:
    columns = [
        (
            name,
            column.describe(),
            _missing(sum(site.observed[name] for site in agreement.sites.values()), agreement.rows),
            some(label for label, site in agreement.sites.items() if not site.observed[name]),
            number(agreement.noise.get(name)),
        )
        for name, column in agreement.schema.items()
    ]
    sites = [
        (name, f"{site.rows:,}", _missing(sum(site.observed.values()), site.rows * len(agreement.schema)))
        for name, site in agreement.sites.items()
    ]
    blocks = [
        Table("columns", ("column", "type", "missing cells", "absent at", "noise variance"), columns),
        Table("sites", ("site", "rows", "missing cells"), sites),
    ]
    return PageSection("data", "Data", blocks)


def _traffic(agreement: Agreement, settings: Settings, history: Sequence[Record]) -> PageSection:
    """All that a site sends, in the order in which it does."""
    summary = "Its row count; for each column, moments and counts of missing cells, zeros and levels"
    rows, spent = [("summary", summary, "once", "")], []
    if settings.privacy.epsilon is not None:
        plan = Plan.of(agreement, settings)
        rows, spent = [("summary", "Its noisy row count, level counts and moments", "once", "")], [Text(plan.statement)]
        rows += [("counts", "Noisy tables of counts", "once", "")] * bool(plan.tables)
        rows += [("moments", "Noisy cross-products, for discovery", "once", "")] * settings.graph.discover
        rows += [("answer", "A noisy histogram and noisy sums of its rows' scores", "once", "")] * agreement.answers
    proxies = [
        (key.column, _names(key.inputs))
        for key in conditionals_for(agreement, variables_for(agreement, settings))
        if key.column in agreement.shared
    ]
    for stage in dict.fromkeys(record["stage"] for record in history):
        sent = [record.get("bytes_sent", 0) for record in history if record["stage"] == stage]
        if any(sent):
            size = tqdm.format_sizeof(sum(sent), "B")
            rows.append((stage, "The shared networks' weights and optimiser moments", f"{len(sent)} rounds", size))
            if stage.endswith("encoder"):
                rows.append((stage, "Its loss on held-out pictures; each kind's count and moments of scores", "", ""))
            if stage == "tuning":
                rows.append((stage, "Each shared proxy's mean loss on held-out rows, for each flexibility", "once", ""))
        else:
            rows.append((stage, "Nothing: this stage runs at the site", "", ""))
    blocks: list[Block] = [
        *spent,
        Text(
            "Training moves no row. The warnings and this page add sums over each site's rows: shares of bins, "
            "distances, regression moments, counts and moments by arm, and each site's effects."
            + " The weights are read only as their average over the sites."
            * settings.privacy.secure_aggregation
        ),
        Table("messages", ("stage", "what a site sends", "how often", "size, at most"), rows),
        Table("shared proxies", ("proxy of", "given"), proxies) if proxies else Text("No mechanism is shared."),
    ]
    return PageSection("traffic", "What left each site", blocks)


def _distributions(fit: GoodnessOfFit) -> PageSection:
    worst = set(sorted(fit.distances, key=fit.mean, reverse=True)[:MOST_PANELS])
    caption = (
        "Shares of real rows (blue) and of generated rows (orange line), over all sites that record the column. "
        "The end bins take what lies beyond them, and a missing cell counts as the model's draw for its row. "
        f"Of many levels, the {figures.MOST_BARS} commonest are shown."
    )
    if len(worst) < len(fit.distances):
        caption += f" These are the {MOST_PANELS} columns with the largest distances."
    figure = figures.distributions([fit.agreement.schema[n] for n in fit.distances if n in worst], fit.shares)
    measures = {"tvd": "total variation", "wasserstein": "Wasserstein, in standard deviations"}
    rows = []
    for name, by_site in fit.distances.items():
        site = max(by_site, key=by_site.__getitem__)
        rows.append((name, measures[fit.measure(name)], f"{fit.mean(name):.3f}", f"{by_site[site]:.3f}", site))
    blocks: list[Block] = [
        Picture("distributions", figure, caption),
        Table("distances", ("column", "distance", "mean over sites", "largest", "at"), rows),
        Text("Distances include sampling noise, so small sites have large ones. The warnings allow for that."),
    ]
    return PageSection("fit", "Real and generated", blocks)


def _training(history: Sequence[Record]) -> PageSection:
    caption = "Each stage's loss by round. Losses against critics need not fall."
    return PageSection("training", "Training", [Picture("curves", figures.training_curves(history), caption)])


def _names(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_NAMES]) + (f" and {len(names) - MOST_NAMES} more" if names[MOST_NAMES:] else "")


def _missing(observed: int, cells: int) -> str:
    return f"{cells - observed:,} ({1 - observed / cells:.1%})" if observed < cells else "0"
