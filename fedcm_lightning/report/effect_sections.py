"""The sections about one effect, in the order in which a reviewer reads them."""

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import some
from fedcm_lightning.estimands.results import SCALES, Effect, e_value
from fedcm_lightning.report import tables
from fedcm_lightning.report.content import (
    Block,
    Bullets,
    Equation,
    PageSection,
    Picture,
    Table,
    Text,
    number,
    p_value,
    span,
)
from fedcm_lightning.report.forest import Line, forest
from fedcm_lightning.report.methods import METHODS, methods
from fedcm_lightning.report.review import Review
from fedcm_lightning.report.review_figures import (
    BALANCED,
    plot_balance,
    plot_controls,
    plot_overlap,
    plot_sensitivity,
    plot_survival,
)
from fedcm_lightning.report.typesetting import is_formula
from fedcm_lightning.tables.agreement import Agreement

MOST_LINES = 24
ROUNDED = "Where a count would show a few people, it and those beside it are rounded, so a zero may stand for a few."


def effect_sections(agreement: Agreement, settings: Settings, review: Review, key: str) -> list[PageSection]:
    """`key` is "effect", or that with a number, which the titles then carry too."""
    suffix = key.removeprefix("effect")
    parts: dict[str, list[Block]] = {
        "effect": _answer(agreement, review),
        "survival": _survival(review),
        "cohort": _cohort(review, settings),
        "diagnostics": _diagnostics(review),
        "balance": _balance(review),
        "overlap": _overlap(review),
        "subgroups": _subgroups(review),
        "sensitivity": _sensitivity(review),
        "assumptions": _assumptions(review),
        "methods": [Text(methods(agreement, settings, review))],
    }
    return [
        PageSection(name + suffix, (name + suffix).replace("_", " ").capitalize(), blocks)
        for name, blocks in parts.items()
        if blocks
    ]


def _answer(agreement: Agreement, review: Review) -> list[Block]:
    effect = review.effect
    overall = {
        "overall": effect,
        **effect.parts,
        **{f"if {edges}": each for edges, each in effect.orientations.items()},
        **{f"if gaps are {reading}": each for reading, each in effect.readings.items()},
        **({"crude, with no adjustment": effect.crude} if effect.crude and effect.method != "withheld" else {}),
        **({"calibrated by negative controls": effect.calibrated} if effect.calibrated else {}),
    }
    sites = effect.sites if len(effect.sites) > 1 else {}
    rows = {site: agreement.sites[site].rows for site in sites if site in agreement.sites}
    largest = {*sorted(sites, key=lambda site: -rows.get(site, 0))[:MOST_LINES]}
    own = effect.evidence if sites else {}
    lines = [Line(label, each, overall=each is effect) for label, each in overall.items()]
    lines += [Line(s, own.get(s), each) if own else Line(s, each) for s, each in sites.items() if s in largest]
    caption = "Marks are estimates, and lines 95% intervals."
    if own:
        caption += " Blue is what a site's own rows say. Grey borrows from the other sites as far as they agree."
    elif sites:
        caption += " A site's line is the model's answer for its people, and no evidence of its own."
    if any(line.effect and line.effect.bounds for line in lines):
        caption += " Orange bars are bounds, where there is no estimate."
    if len(largest) < len(sites):
        caption += f" The {MOST_LINES} largest sites are shown."
    table = [
        (label, *_numbers(each), *_numbers(alone), span(each.bounds), span(each.bounds_fit, ", "))
        for label, each, alone in (
            *((label, each, None) for label, each in overall.items()),
            *((site, each, own.get(site)) for site, each in sites.items()),
        )
    ]
    header = ("for", "estimate", "95% interval", "by its own rows", "their interval", "bounds", "misfit at the bounds")
    ratio = effect.scale.endswith("ratio")
    axis = SCALES.get(effect.scale, effect.scale) + ", on a logarithmic axis" * ratio
    return [
        Text(effect.query, "question"),
        Text(effect.summary, "headline"),
        *(
            Text(each)
            for each in (
                effect.reading,
                _test(effect),
                METHODS.get(effect.method),
                _heterogeneity(effect),
                _pooled(effect),
            )
            if each
        ),
        Picture("by site", forest(lines, axis, ratio), caption),
        Table("numbers", header, table),
        *([Text(review.gap, "note")] if review.gap else []),
    ]


def _numbers(effect: Effect | None) -> tuple[str, str]:
    return (number(effect.estimate), span(effect.interval)) if effect else ("", "")


def _test(effect: Effect) -> str:
    of, error = " of its logarithm" * effect.scale.endswith("ratio"), number(effect.standard_error, 3)
    return f"The standard error{of} is {error}, and the p-value is {p_value(effect.p_value)}." if error else ""


def _pooled(effect: Effect) -> str:
    if (found := effect.random_effects) is None:
        return ""
    new = f" At a new site, expect {span(found.prediction_interval, digits=3)}." * bool(found.prediction_interval)
    return (
        f"With random effects, the sites' mean is {number(found.estimate, 3)} ({span(found.interval, digits=3)}), and "
        f"I² is {found.i2:.0%}.{new}"
    )


def _heterogeneity(effect: Effect) -> str:
    if effect.heterogeneity is None or effect.heterogeneity_p is None:
        return ""
    test = p_value(effect.heterogeneity_p)
    if effect.heterogeneity_p >= 0.05:
        return f"The sites' own estimates differ by no more than chance explains (p-value {test})."
    of = "logarithms" if effect.scale.endswith("ratio") else "true effects"
    spread = number(effect.heterogeneity, 2)
    return f"The effect differs between sites (p-value {test}): the standard deviation of their {of} is about {spread}."


def _survival(review: Review) -> list[Block]:
    if (curves := review.curves) is None:
        return []
    caption = (
        "What would happen if everyone whom the answer is for had each treatment, with pointwise 95% bands. The "
        "numbers at risk are the people who were still being followed at that time."
    )
    header = [
        f"time ({curves.unit})",
        *(f"risk with {arm}" for arm in review.arms),
        *(f"at risk: {each}" for each in curves.at_risk),
    ]
    places = {time: at for at, time in enumerate(curves.ticks)}
    rows = [
        [
            number(time),
            *(f"{risk:.3f} ({low:.3f} to {high:.3f})" for risk, low, high in curves.risks[:, index]),
            *(f"{each[places[time]]:,}" if time in places else "" for each in curves.at_risk.values()),
        ]
        for index, time in enumerate(curves.times)
        if time in (*places, curves.times[-1])
    ]
    medians = tables.medians(review)
    return [
        Picture("adjusted curves", plot_survival(curves, review.arms), f"{caption} {ROUNDED}"),
        Table("risks", header, rows),
        *([Table.of("median time to the event", medians)] if medians.low.notna().any() else []),
    ]


def _cohort(review: Review, settings: Settings) -> list[Block]:
    if review.cohort is None:
        return []
    note = "These are the people as they were observed, with no adjustment."
    note += " The events are those of the whole follow-up." * bool(review.curves)
    return [
        Table.of("characteristics", tables.characteristics(review, settings.dataset)),
        Table.of("people by site and arm", tables.cohort(review, settings.dataset)),
        Text(f"{note} Medians and quartiles are read from a histogram. {ROUNDED}", "note"),
    ]


def _diagnostics(review: Review) -> list[Block]:
    effect, checks = review.effect, tables.diagnostics(review)
    blocks: list[Block] = [Table.of("checks at OHDSI's thresholds", checks)] if checks.value.notna().any() else []
    if effect.controls:
        caption = "The treatment can't cause these outcomes, so they should lie between the dashed lines."
        blocks += [
            Picture("negative controls", plot_controls(effect), caption),
            Table.of("negative controls", tables.estimates(effect.controls, "outcome")),
        ]
    return blocks


def _balance(review: Review) -> list[Block]:
    if review.compared is None or (table := review.compared.balance).empty:
        return []
    left = table.covariate[table.after.abs() > BALANCED]
    verdict = (
        f"After weighting, the arms still differ by more than {BALANCED} standard deviations in {some(left)}. "
        "For that part of the adjustment, the answer relies on the model of the outcome."
        if len(left)
        else f"After weighting, no covariate differs between the arms by over {BALANCED} standard deviations."
    )
    if review.randomised:
        verdict = (
            "The treatment was randomised, so within its strata any difference between the arms is chance, which the "
            f"interval allows for. {verdict}"
        )
    caption = (
        f"Rows with {review.groups[1]} less those with {review.groups[0]}. A row is weighted by the inverse of its "
        "chance of its own treatment, and the largest weights are clipped. A missing cell counts as the model's draw "
        "for it."
    )
    caption += f" {ROUNDED}"
    caption += f" The {MOST_LINES} largest differences are shown." * (len(table) > MOST_LINES)
    largest = table[["before", "after"]].abs().max(axis=1).nlargest(MOST_LINES).index
    rows = [
        (name, *(f"{each:.1%}" if is_share else number(each) for each in means), f"{before:.3f}", f"{after:.3f}")
        for name, is_share, *means, before, after in table.itertuples(index=False)
    ]
    return [
        Text(verdict),
        Picture("differences", plot_balance(table[table.index.isin(largest)]), caption),
        Table("covariates by arm", ("mean or share", *review.groups, "difference before", "after weighting"), rows),
    ]


def _overlap(review: Review) -> list[Block]:
    if (compared := review.compared) is None:
        return []
    worth = " and ".join(
        f"{rows:,.0f} rows with {arm}" for rows, arm in zip(compared.effective_rows, review.groups, strict=True)
    )
    caption = "Where one arm has rows and the other has none, the answer is the model's extrapolation."
    caption += f" {ROUNDED}"
    return [
        Text(f"After weighting, the arms are worth {worth}."),
        Picture("propensity", plot_overlap(compared.overlap.numpy(), review.groups), caption),
    ]


def _subgroups(review: Review) -> list[Block]:
    if review.subgroups is None or (table := review.subgroups).empty:
        return []
    covariates, least = table.covariate.nunique(), table.iloc[0]
    verdict = (
        f'The effect differs between the groups of "{least.covariate}", even allowing for the number of covariates.'
        if least.p_value * covariates < 0.05
        else "No covariate's groups differ by more than chance explains, allowing for the number of covariates."
    )
    shown = table[table.covariate.isin(table.covariate[:MOST_LINES])]
    lines = [Line(each.group, Effect("", each.estimate, (each.low, each.high), True)) for each in shown.itertuples()]
    overall = Line("overall", review.difference, overall=True)
    figure = forest([overall, *lines], f"difference in {review.measured}")
    caption = (
        "Doubly robust differences with 95% intervals, the clearest modifier first. The groups were not chosen in "
        "advance, so take them as questions for another study. Where risks differ, one ratio gives unequal differences."
    )
    rows = [
        (each.group, f"{each.rows:,}", number(each.estimate), span((each.low, each.high)), p_value(each.p_value))
        for each in table.itertuples()
    ]
    header = ("group", "rows", "difference", "95% interval", "p-value of equal groups")
    return [Text(verdict), Picture("by group", figure, caption), Table("numbers", header, rows)]


def _sensitivity(review: Review) -> list[Block]:
    effect, blocks = review.effect, list[Block]()
    if effect.e_value is not None:
        text = (
            f"The E-value is {effect.e_value:.3g}: to explain the estimate away, an omitted confounder would need a "
            "risk ratio that large with both the treatment and the outcome (VanderWeele and Ding, 2017)."
        )
        if effect.scale == "ratio" and effect.interval and effect.interval[0] > 0:
            nearest = min(max(1.0, effect.interval[0]), effect.interval[1])
            text += f" To bring the interval to 1, it would need {e_value(nearest):.3g}."
        blocks.append(Text(text))
    if found := review.sensitivity:
        caption = (
            "An omitted confounder in the shaded region could remove the effect (Chernozhukov, Cinelli and others, "
            "2022). The bias is that of the difference between the arms' means."
        )
        blocks += [Text(str(found)), Picture("omitted confounder", plot_sensitivity(found), caption)]
    return blocks


def _assumptions(review: Review) -> list[Block]:
    effect, blocks = review.effect, list[Block]()
    if effect.assumptions:
        blocks += [Text("The answer is right only if all of these hold."), Bullets(effect.assumptions)]
    reasons = {f"if {edges}: ": each.identification for edges, each in effect.orientations.items()}
    for label, reason in (reasons or {"": effect.identification}).items():
        if is_formula(reason):
            blocks += [Text(f"{label}By the graph, the observed distribution gives the effect."), Equation(reason)]
        elif reason:
            blocks.append(Text(label + reason))
    if review.within_sites and effect.method == "doubly robust" and is_formula(effect.identification):
        blocks.append(Text("The formula is applied within each site, so the site is adjusted for too.", "note"))
    return blocks
