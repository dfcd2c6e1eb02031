"""What a question returns."""

import math
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any

from scipy.special import stdtrit

from fedcm_lightning.estimands.pooling import Pooled, pooled
from fedcm_lightning.findings import Finding

Range = tuple[float, float]

MOST_SITES_SHOWN = 12
Z = 1.959963984540054

SCALES = {
    "ratio": "ratio",
    "odds_ratio": "odds ratio",
    "hazard_ratio": "hazard ratio",
    "rmst": "difference in restricted mean time",
}


@dataclass(frozen=True)
class Sensitivity:
    """How strong a confounder that the graph omits would have to be (Chernozhukov, Cinelli and others, 2022).

    Attributes:
        robustness: The share of what is left of both treatment and outcome that it must explain to remove the effect.
        robustness_of_interval: The same, to bring the interval to zero.
        strongest: The measured covariate whose omission would bias the answer most.
        treatment_share: The share of the treatment's remaining variance that this covariate explains.
        outcome_share: The same of the outcome's.
        bias: The most that an omitted confounder as strong as this covariate could move the answer.
    """

    robustness: float
    robustness_of_interval: float
    strongest: str | None = None
    treatment_share: float | None = None
    outcome_share: float | None = None
    bias: float | None = None

    def __str__(self) -> str:
        text = (
            f"To remove the effect, an omitted confounder would have to explain {self.robustness:.1%} of what is left "
            "of both the treatment and the outcome."
        )
        return text + (
            f' The strongest measured one, "{self.strongest}", explains {self.treatment_share:.1%} of the first and '
            f"{self.outcome_share:.1%} of the second; one like it could move the answer by {_number(self.bias or 0)}."
            if self.strongest
            else ""
        )


@dataclass(frozen=True)
class RandomEffects:
    """The mean of the sites' true effects, from their own evidence. A small site counts for more than its people do.

    Attributes:
        estimate: DerSimonian and Laird's (1986), on the effect's scale.
        interval: Its 95% interval, by Knapp and Hartung (2003).
        prediction_interval: Where the true effect at a new site lies, with 95% confidence. It takes three sites.
        i2: The share of the variance between the sites' estimates that chance doesn't explain, from 0 to 1.
    """

    estimate: float
    interval: Range
    prediction_interval: Range | None
    i2: float


@dataclass(frozen=True)
class Effect:
    """The outcome under one setting of the treatments against another.

    Attributes:
        query: The question in words.
        estimate: The answer on its `scale`; None if the effect isn't `identifiable`.
        interval: The 95% confidence interval, of the estimate or of the bounds.
        identifiable: Whether the graph and unlimited data would settle the answer.
        bounds: Where they wouldn't, every value that they allow.
        bounds_fit: How far the model at each bound is from the data, as a total variation distance.
        sites: The effect for each site's people. It borrows from the other sites as far as they agree.
        orientations: Where an undirected edge decides the answer, the effect under each choice.
        identification: The formula, or what stands in its way.
        warnings: Those of the question, then those of the run that bear on it.
        scale: "difference", "ratio", "odds_ratio", "rmst" or "hazard_ratio".
        means: The outcome's mean, risk or restricted mean time under the first setting and under the second. Beside
            a hazard ratio, they are the risks that it implies.
        reading: The `means` as a sentence.
        method: "doubly robust"; or the model's own answer: "bootstrap", "jackknife", or "plug-in" with no interval;
            "crude"; or "withheld", where too few people have the event.
        e_value: For an event, the risk ratio with both treatment and outcome that an omitted confounder would need
            to explain the estimate away (VanderWeele and Ding, 2017).
        sensitivity: The same for any outcome, where one treatment's two levels are compared by adjustment.
        evidence: The effect at each site by its own rows alone, where they can tell.
        heterogeneity: The standard deviation of the sites' true effects; of their logarithms, for a ratio.
        heterogeneity_p: The p-value of their being equal.
        assumptions: What the answer takes for granted.
        parts: For `query.via`, the direct and the indirect effect.
        crude: The same question with no adjustment, straight from the rows' counts and means.
        readings: Where it matters why cells are missing, the answer if that is "random" and if it is "informative".
        calibrated: The answer, allowing for the bias that the negative controls show.
        controls: The same question about each negative control, whose true answer is no effect.
    """

    query: str
    estimate: float | None
    interval: Range | None
    identifiable: bool
    bounds: Range | None = None
    bounds_fit: Range | None = None
    sites: dict[str, "Effect"] = field(default_factory=dict)
    orientations: dict[str, "Effect"] = field(default_factory=dict)
    identification: str = ""
    warnings: tuple[Finding, ...] = ()
    scale: str = "difference"
    means: Range | None = None
    reading: str = ""
    method: str = ""
    e_value: float | None = None
    sensitivity: Sensitivity | None = None
    evidence: dict[str, "Effect"] = field(default_factory=dict)
    heterogeneity: float | None = None
    heterogeneity_p: float | None = None
    assumptions: tuple[str, ...] = ()
    parts: dict[str, "Effect"] = field(default_factory=dict)
    crude: "Effect | None" = None
    readings: dict[str, "Effect"] = field(default_factory=dict)
    calibrated: "Effect | None" = None
    controls: dict[str, "Effect"] = field(default_factory=dict)
    _null: Pooled | None = field(default=None, repr=False, compare=False)  # the controls' biases
    _estimand: Any = field(default=None, repr=False, compare=False)  # for the report, which asks further
    _answered_by: Any = field(default=None, repr=False, compare=False)  # the agreement, and the sites

    @property
    def standard_error(self) -> float | None:
        """The one that the interval implies. For a ratio it is that of the logarithm."""
        low, _, high = self.linked or (0.0, 0.0, 0.0)
        return (high - low) / (2 * Z) if high > low else None

    @property
    def p_value(self) -> float | None:
        """Two-sided, against no effect. It is below 0.05 exactly where the interval leaves that out."""
        if self.standard_error is None or self.linked is None:
            return None
        low, value, high = self.linked
        return math.erfc(abs(value) * Z / max(value - low if value > 0 else high - value, 1e-300) / math.sqrt(2))

    @property
    def random_effects(self) -> RandomEffects | None:
        """Over the `evidence`, if two sites or more have any."""
        told = [
            (each.linked[1], error) for each in self.evidence.values() if each.linked and (error := each.standard_error)
        ]
        if len(told) < 2:
            return None
        found = pooled(*zip(*told, strict=True))

        def around(spread: float, freedom: int) -> Range:
            margin = float(stdtrit(freedom, 0.975)) * spread
            return self.unlinked(found.mean - margin), self.unlinked(found.mean + margin)

        new = around(found.spread, found.size - 2) if found.size > 2 else None
        return RandomEffects(
            self.unlinked(found.mean), around(math.sqrt(found.variance), found.size - 1), new, found.i2
        )

    @property
    def linked(self) -> tuple[float, float, float] | None:
        """The interval's low end, the estimate and the high end; of a ratio, their logarithms."""
        if self.estimate is None or self.interval is None:
            return None
        found = self.interval[0], self.estimate, self.interval[1]
        if not self.scale.endswith("ratio"):
            return found
        return (math.log(found[0]), math.log(found[1]), math.log(found[2])) if found[0] > 0 else None

    def unlinked(self, value: float) -> float:
        return math.exp(min(value, 700)) if self.scale.endswith("ratio") else value

    def to_dict(self) -> dict[str, Any]:
        """The effect as plain containers, as in `effect.json`."""

        def plain(value: Any) -> Any:
            if isinstance(value, Effect):
                return value.to_dict()
            if isinstance(value, dict):
                return {key: effect.to_dict() for key, effect in value.items()}
            if isinstance(value, tuple):
                return [str(each) if isinstance(each, Finding) else each for each in value]
            return asdict(value) if is_dataclass(value) else value  # type: ignore[arg-type]

        names = (*(each.name for each in fields(self) if each.repr), "standard_error", "p_value", "random_effects")
        return {name: plain(getattr(self, name)) for name in names}

    @property
    def summary(self) -> str:
        """The numbers, on one line."""
        interval = f" (95% interval {_span(self.interval)})" if self.interval else ""
        if self.estimate is not None:
            return f"{SCALES.get(self.scale, '')} {_number(self.estimate)}{interval}".lstrip()
        return f"not identifiable; bounds {_span(self.bounds)}{interval}" if self.bounds else "no support"

    def __str__(self) -> str:
        ways = {f"if {edges}": each for edges, each in self.orientations.items()}
        parts = self.parts or ways or (self.sites if len(self.sites) > 1 else {})
        lines = [f"{self.query}: {self.summary}", *(f"  {name}: {each.summary}" for name, each in parts.items())]
        if parts is self.sites and len(parts) > MOST_SITES_SHOWN:
            lines[1:] = [f"  {len(parts)} sites: {_range_of(parts)}. The effect's `sites` has each."]
        lines += (
            [f"  calibrated by {len(self.controls)} negative controls: {self.calibrated.summary}"]
            if self.calibrated
            else []
        )
        return "\n".join([*lines, self.reading] if self.reading else lines)


@dataclass(frozen=True)
class Mediation:
    """Natural effects: `direct` and `indirect` add up to `total`, or multiply to it on a ratio's scale.

    Attributes:
        direct: The effect with the mediators left as they would be under the first value of the treatment.
        indirect: The effect of the mediators' then following the treatment.
        total: Both together.
    """

    direct: Effect
    indirect: Effect
    total: Effect

    def to_dict(self) -> dict[str, Any]:
        """The three effects as plain containers."""
        return {each.name: getattr(self, each.name).to_dict() for each in fields(self)}

    def __str__(self) -> str:
        return "\n".join(f"{each.query}: {each.summary}" for each in (self.total, self.direct, self.indirect))


def e_value(risk_ratio: float) -> float:
    """VanderWeele and Ding's.

    >>> round(e_value(3.9), 2), e_value(1.0)
    (7.26, 1.0)
    """
    ratio = max(risk_ratio, 1 / risk_ratio)
    return ratio + math.sqrt(ratio * (ratio - 1))


def as_risk_ratio(hazard_ratio: float, risk: float) -> float:
    """VanderWeele's (2017) approximation for a common event. For a rare one the two ratios are alike.

    >>> round(as_risk_ratio(0.5, 0.4), 3), as_risk_ratio(0.5, 0.1)
    (0.62, 0.5)
    """
    return hazard_ratio if risk < 0.15 else (1 - 0.5 ** math.sqrt(hazard_ratio)) / (1 - 0.5**hazard_ratio**-0.5)


def _range_of(sites: dict[str, Effect]) -> str:
    answers = sorted((each.estimate, site) for site, each in sites.items() if each.estimate is not None)
    if not answers:
        ends = [end for each in sites.values() for end in each.bounds or ()]
        return f"their bounds lie within {_span((min(ends), max(ends)))}" if ends else "none has an answer of its own"
    (low, lowest), (high, highest), quarter = answers[0], answers[-1], len(answers) // 4
    without = f"; {len(sites) - len(answers)} with no estimate" * (len(answers) < len(sites))
    half = _span((answers[quarter][0], answers[-1 - quarter][0]))
    return f'from {_number(low)} at "{lowest}" to {_number(high)} at "{highest}", the middle half from {half}{without}'


def _span(ends: Range) -> str:
    return " to ".join(map(_number, ends))


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
