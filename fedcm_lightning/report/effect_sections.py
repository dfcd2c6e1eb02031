"""The sections about one effect, in the order in which a reviewer reads them."""

from fedcm_lightning.errors import some
from fedcm_lightning.estimands.results import SCALES, Effect, e_value
from fedcm_lightning.report.content import Block, Bullets, Equation, PageSection, Picture, Table, Text, number, span
from fedcm_lightning.report.forest import Line, forest
from fedcm_lightning.report.review import Review
from fedcm_lightning.report.review_figures import BALANCED, plot_balance, plot_overlap, plot_sensitivity, plot_survival
from fedcm_lightning.report.typesetting import is_formula
from fedcm_lightning.tables.agreement import Agreement

MOST_LINES = 24
ROUNDED = "Where a count would show a few people, it and those beside it are rounded, so a zero may stand for a few."
METHODS = {
    "doubly robust": "The estimate is doubly robust: the model's answer, corrected by the cross-fitted residuals of "
    "the sites' rows. The interval comes from the same sums.",
    "bootstrap": "The estimate is the model's own, and the interval is a bootstrap's.",
    "jackknife": "The estimate is the model's own, and the interval is a jackknife's over the folds.",
    "plug-in": "The estimate is the model's own, and the run has no copies to give an interval.",
    "withheld": "Too few people have the event for the sites to say in which arm, so the interval allows for any "
    "count.",
}


def effect_sections(agreement: Agreement, review: Review, key: str) -> list[PageSection]:
    """`key` is "effect", or that with a number, which the titles then carry too."""
    suffix = key.removeprefix("effect")
    parts = {
        "effect": _answer(agreement, review),
        "survival": _survival(review),
        "cohort": _cohort(review),
        "balance": _balance(review),
        "overlap": _overlap(review),
        "subgroups": _subgroups(review),
        "sensitivity": _sensitivity(review),
        "assumptions": _assumptions(review),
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
        *(Text(each) for each in (effect.reading, METHODS.get(effect.method), _heterogeneity(effect)) if each),
        Picture("by site", forest(lines, axis, ratio), caption),
        Table("numbers", header, table),
        *([Text(review.gap, "note")] if review.gap else []),
    ]


def _numbers(effect: Effect | None) -> tuple[str, str]:
    return (number(effect.estimate), span(effect.interval)) if effect else ("", "")


def _heterogeneity(effect: Effect) -> str:
    if effect.heterogeneity is None or effect.heterogeneity_p is None:
        return ""
    test = _p_value(effect.heterogeneity_p)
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
        "numbers at risk are the real rows under observation in the interval that starts at that time."
    )
    header = ["time", *(f"risk with {arm}" for arm in review.arms), *(f"at risk: {each}" for each in curves.at_risk)]
    rows = [
        [
            number(time),
            *(f"{risk:.3f} ({low:.3f} to {high:.3f})" for risk, low, high in curves.risks[:, index]),
            *(f"{each[index]:,}" if index < len(each) else "" for each in curves.at_risk.values()),
        ]
        for index, time in enumerate(curves.times)
    ]
    caption += f" {ROUNDED}"
    return [Picture("adjusted curves", plot_survival(curves, review.arms), caption), Table("risks", header, rows)]


def _cohort(review: Review) -> list[Block]:
    if (cohort := review.cohort) is None:
        return []

    def cells(counts: dict[str, list[int]]) -> list[str]:
        sizes, events = counts["rows"], counts.get("events", [])
        shares = (f" ({each / rows:.1%})" if rows else "" for each, rows in zip(events, sizes, strict=False))
        second = f"{sizes[1] / sum(sizes):.1%}" if sum(sizes) else ""
        return [*(f"{each:,}" for each in sizes), second, *(f"{n:,}{s}" for n, s in zip(events, shares, strict=True))]

    header = ["site", *(f"{arm}: rows" for arm in review.arms), f"{review.arms[1]}: share"]
    header += [f"{arm}: events" for arm in review.arms if "events" in cohort.total]
    lines = [("all sites", cohort.total), *(cohort.sites.items() if len(cohort.sites) > 1 else ())]
    note = "These are the rows as they were observed, with no adjustment."
    note += " The events are those of the whole follow-up." * bool(review.curves) + f" {ROUNDED}"
    return [Table("rows by arm and site", header, [[site, *cells(each)] for site, each in lines]), Text(note, "note")]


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
        f"Rows with {review.arms[1]} less those with {review.arms[0]}. A row is weighted by the inverse of its chance "
        "of its own treatment, and the largest weights are clipped. A missing cell counts as the model's draw for it."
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
        Table("covariates by arm", ("mean or share", *review.arms, "difference before", "after weighting"), rows),
    ]


def _overlap(review: Review) -> list[Block]:
    if (compared := review.compared) is None:
        return []
    worth = " and ".join(
        f"{rows:,.0f} rows with {arm}" for rows, arm in zip(compared.effective_rows, review.arms, strict=True)
    )
    caption = "Where one arm has rows and the other has none, the answer is the model's extrapolation."
    caption += f" {ROUNDED}"
    return [
        Text(f"After weighting, the arms are worth {worth}."),
        Picture("propensity", plot_overlap(compared.overlap.numpy(), review.arms), caption),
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
        (each.group, f"{each.rows:,}", number(each.estimate), span((each.low, each.high)), _p_value(each.p_value))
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


def _p_value(value: float) -> str:
    return f"{value:.2g}" if value >= 0.001 else "below 0.001"
