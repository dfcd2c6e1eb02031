"""The features that can't be used together."""

from typing import TYPE_CHECKING

from fedcm_lightning.errors import ConfigError

if TYPE_CHECKING:
    from fedcm_lightning.config.settings import Settings

_DESIGNS = (
    *("where", "derive", "counts", "negative_controls", "unit"),
    *("cluster", "person", "weights", "measured_at", "noise_variance", "missingness"),
)
_NEEDS_SCORES = ("privacy.epsilon", "graph=discovered", "intervals without folds", "dataset.noise_variance")
_INCOMPATIBLE = {
    "dataset.where": ("privacy.epsilon",),
    "dataset.derive": ("privacy.epsilon",),
    "dataset.negative_controls": ("privacy.epsilon", "graph=discovered", "dataset.unit", "dataset.measured_at"),
    "dataset.unit": (
        *_NEEDS_SCORES,
        "objective=wgan",
        "dataset.measured_at",
        "dataset.missingness",
        "an exposure in dataset.types",
    ),
    "dataset.counts": (
        *_NEEDS_SCORES,
        "dataset.unit",
        "dataset.cluster",
        "dataset.person",
        "dataset.weights",
        "holdout",
    ),
    "an exposure in dataset.types": ("privacy.epsilon", "graph=discovered"),
}


def require_compatible(settings: "Settings") -> None:
    dataset = settings.dataset
    used = {f"dataset.{key}": getattr(dataset, key, None) for key in _DESIGNS} | {
        "an exposure in dataset.types": dataset.exposures,
        "privacy.epsilon": settings.private,
        "holdout": settings.holdout,
        "graph=discovered": settings.graph.discover,
        "objective=wgan": not settings.objective.likelihood,
        "intervals without folds": not settings.intervals.folds or settings.intervals.replicas == 0,
    }
    for feature in filter(used.get, _INCOMPATIBLE):
        for other in filter(used.get, _INCOMPATIBLE[feature]):
            raise ConfigError(f"{feature} can't be used with {other}. Unset one of the two.")
    if settings.private and (dataset.cluster or dataset.weights or dataset.person):
        raise ConfigError(
            "privacy.epsilon protects one row of weight one, so it doesn't cover dataset.cluster, "
            "dataset.weights or dataset.person. Unset one of the two."
        )
    if settings.private and (any((dataset.measured_at or {}).values()) or dataset.missingness):
        raise ConfigError("privacy.epsilon covers no later visit in dataset.measured_at, and no dataset.missingness.")
    if settings.private and (settings.start_from or (settings.trainer.accumulate_grad_batches or 1) > 1):
        raise ConfigError(
            "privacy.epsilon pays for one run with one noisy gradient in each step, so it covers neither "
            "start_from nor trainer.accumulate_grad_batches."
        )
