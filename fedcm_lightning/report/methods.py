"""A paragraph of methods, from what the study did."""

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import some
from fedcm_lightning.report.review import Review
from fedcm_lightning.storage.format import installed_version
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.protocol import criteria
from fedcm_lightning.tables.types.period import period_of

SOFTWARE = f"fedcm-lightning {installed_version() or ''}".strip()
METHODS = {
    "doubly robust": "The estimate is doubly robust: the model's answer, corrected by the cross-fitted residuals of "
    "the sites' rows. The interval comes from the same sums.",
    "bootstrap": "The estimate is the model's own, and the interval is a bootstrap's.",
    "jackknife": "The estimate is the model's own, and the interval is a jackknife's over the folds.",
    "plug-in": "The estimate is the model's own, and the run has no copies to give an interval.",
    "withheld": "Too few people have the event for the sites to say in which arm, so the interval allows for any "
    "count.",
}


def methods(agreement: Agreement, settings: Settings, review: Review) -> str:
    effect, dataset, period = review.effect, settings.dataset, period_of(agreement.schema)
    eligible = "; ".join(each.sql("duckdb") for each in criteria(dataset))
    derived = "; ".join(f"{name} as {text}" for name, text in (dataset.derive or {}).items())
    sites, fewest = (
        len(effect._answered_by[1] if effect._answered_by else agreement.sites),
        settings.privacy.smallest_count,
    )
    adjusted = some(review.adjusted, 50) + ", and for the site" * review.within_sites
    sentences = {
        f"We analysed the records of {sites} site{'s' * (sites > 1)} with {SOFTWARE}, which fits one causal model from "
        "the sites' sums and model weights.": True,
        f"People were eligible if they met these criteria: {eligible}.": eligible,
        f"We derived {derived}.": derived,
        f"We estimated the {effect.query[:1].lower()}{effect.query[1:]}.": True,
        f"The causal graph was {'discovered from the data' if settings.graph.discover else 'stated'}.": True,
        f"The answer is adjusted for {adjusted}.": review.adjusted,
        f"Follow-up was cut into {period and period.count} periods, and the g-formula allowed for covariates that "
        "earlier treatment changes.": period,
        METHODS.get(effect.method, ""): effect.method in METHODS,
        "Missing cells of covariates were imputed by the model.": any(
            each.missing.any() for each in review.characteristics
        ),
        "The sites' own estimates were also pooled with random effects (DerSimonian and Laird, 1986), with the "
        "interval of Knapp and Hartung (2003).": effect.random_effects,
        f"The interval was also calibrated by {len(effect.controls)} negative control outcomes (Schuemie et al., 2014 "
        "and 2018).": effect.calibrated,
        f"Counts that would show fewer than {fewest} people were rounded.": fewest > 1 and not settings.private,
        f"All that left a site is differentially private, with epsilon {settings.privacy.epsilon}.": settings.private,
        "Intervals are at 95%, and p-values are two-sided.": effect.interval,
    }
    return " ".join(filter(sentences.get, sentences))
