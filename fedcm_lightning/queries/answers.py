"""What a question returns."""

from dataclasses import dataclass, field, fields
from typing import Any

Range = tuple[float, float]


@dataclass(frozen=True)
class Effect:
    """E[outcome | do(after)] - E[outcome | do(before)], in the outcome's own units.

    An effect that is not `identifiable` has no `estimate`. Its `bounds` hold every value that the graph and the data
    allow, its `interval` widens them for 95% confidence, and `bounds_fit` says how far the model at each end
    is from the data, as a total variation distance. Where an undirected edge decides the answer, `orientations` has
    the effect under each choice. `warnings` has those of the question, then those of the whole run.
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
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The effect as plain containers, as in `effect.json`."""
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        for name in ("sites", "orientations"):
            plain[name] = {key: effect.to_dict() for key, effect in plain[name].items()}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in plain.items()}

    @property
    def summary(self) -> str:
        """The numbers, on one line."""
        interval = f" (95% interval {_span(self.interval)})" if self.interval else ""
        if self.estimate is not None:
            return f"{_number(self.estimate)}{interval}"
        return f"not identifiable; bounds {_span(self.bounds)}{interval}" if self.bounds else "no support"

    def __str__(self) -> str:
        parts = {f"if {edges}": each for edges, each in self.orientations.items()} or (
            self.sites if len(self.sites) > 1 else {}
        )
        return "\n".join(
            [f"{self.query}: {self.summary}", *(f"  {name}: {each.summary}" for name, each in parts.items())]
        )


def _span(ends: Range) -> str:
    return " to ".join(map(_number, ends))


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
