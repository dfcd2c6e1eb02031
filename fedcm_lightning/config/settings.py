"""The typed settings that Hydra's config becomes. Their defaults and meanings stand in `conf/`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_serializer,
    model_validator,
)

from fedcm_lightning.config.compatibility import require_compatible
from fedcm_lightning.config.section import Config, Section
from fedcm_lightning.config.trainer import ROUNDS, Hardware
from fedcm_lightning.errors import ConfigError, closest

MOST_HELD_OUT = 0.9
REPLICAS = 15
HELD_OUT_LOSS = "holdout/loss"  # the score that `holdout` adds, by its name in the logs

Reading = Literal["random", "informative"]
Widths = Annotated[list[Annotated[int, Field(gt=0, le=4096)]], Field(min_length=1)]


class Target(Section, extra="allow"):
    """A class and its arguments, as Hydra spells them. Without a class, ours is meant."""

    target: str | None = Field(alias="_target_")

    @property
    def arguments(self) -> Config:
        return dict(self.model_extra or {})

    @model_serializer
    def _spelt(self) -> Config:
        return {"_target_": self.target} | self.arguments


class Objective(Section):
    """The weight of each term in the generators' loss."""

    name: str
    likelihood: NonNegativeFloat
    observational: NonNegativeFloat
    interventional: NonNegativeFloat

    @property
    def adversarial(self) -> bool:
        return bool(self.observational or self.interventional)

    @model_validator(mode="after")
    def _reaches_every_generator(self) -> "Objective":
        if not self.likelihood and not self.observational:
            raise ValueError("likelihood and observational can't both be zero")
        return self


class Federation(Section):
    engine: Literal["simulation", "flare"]
    share: str | list[str]
    accept_offer: bool
    site_effects: Literal["auto", "none"]
    algorithm: str
    proximal: NonNegativeFloat
    server_lr: PositiveFloat
    server_momentum: Annotated[float, Field(ge=0, lt=1)]
    tuning_rounds: NonNegativeInt
    rounds: PositiveInt | None
    local_steps: PositiveInt
    site_fraction: Annotated[float, Field(gt=0, le=1)]
    lr: PositiveFloat
    batch_size: PositiveInt

    @property
    def usual_rounds(self) -> int:
        """For proxies that have all to learn."""
        return self.rounds or ROUNDS


class Model(Section):
    hidden: Widths
    bends: Annotated[int, Field(ge=0, le=64)]
    deep_covariates: Annotated[int, Field(ge=0)] | None
    components: Annotated[int, Field(gt=0, le=32)]
    latent_classes: Annotated[int, Field(ge=2, le=256)]
    mechanisms: dict[str, str] | None
    networks: dict[str, Target] | None


class Latents(Section):
    steps: PositiveInt
    lr: PositiveFloat


class Critics(Section):
    hidden: Widths
    steps: PositiveInt
    lr: PositiveFloat
    generator_lr: PositiveFloat


class Stopping(Section):
    patience: NonNegativeInt
    tolerance: NonNegativeFloat


class Intervals(Section):
    folds: Annotated[int, Field(ge=0, le=100)] = 0
    replicas: Annotated[int, Field(ge=0, le=1000)] | None

    @model_validator(mode="after")
    def _can_give_a_spread(self) -> "Intervals":
        if self.replicas == 1:
            raise ValueError("replicas must be 0 (no intervals) or at least 2")
        if self.folds in (1, 2):
            raise ValueError("folds must be 0 (no correction) or at least 3")
        return self

    @property
    def bootstrap(self) -> int:
        """The number of replicas, where a study needs any."""
        return REPLICAS if self.replicas is None else self.replicas


class ImageNetwork(Section):
    rounds: PositiveInt
    lr: PositiveFloat
    network: Target


class ImageGenerator(ImageNetwork):
    rounds: NonNegativeInt


class ImageCritic(Section):
    weight: NonNegativeFloat
    lr: PositiveFloat
    network: Target


class ImageStyles(ImageNetwork):
    width: Annotated[int, Field(gt=0, le=4096)]
    hidden: Widths


class Images(Section):
    size: Annotated[int, Field(ge=8, le=512)]
    kinds: Annotated[int, Field(ge=3, le=256)]
    batch_size: PositiveInt
    local_steps: PositiveInt
    encoder: ImageNetwork
    generator: ImageGenerator
    critic: ImageCritic
    styles: ImageStyles

    @property
    def networks(self) -> list[Target]:
        return [each.network for each in (self.encoder, self.generator, self.critic, self.styles)]

    @property
    def pretrained(self) -> list[str]:
        """The models that its networks load."""
        return [str(each.arguments.get("model")) for each in self.networks if str(each.target).endswith("Pretrained")]


class Privacy(Section):
    epsilon: Annotated[float, Field(ge=0.05, le=100)] | None
    delta: Annotated[float, Field(ge=1e-12, le=0.01)]
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    clip: PositiveFloat
    secure_aggregation: bool
    smallest_count: PositiveInt


class Deployment(Section):
    kit: str | None
    min_sites: PositiveInt
    patience: PositiveFloat
    give_up: PositiveFloat


class Query(Section):
    """The arguments of `Run.effect`, and those that ask for a mediation, survival curves or individual effects too."""

    FILES: ClassVar[tuple[str, ...]] = ("population", "rows")  # the keys that name one. A site is told only `True`.

    treatment: str | list[str] | None = None
    outcome: str | None = None
    values: Any = None
    given: Any = None
    level: Any = None
    outcome_range: Any = None
    scale: Any = None
    at: Any = None
    cause: Any = None
    population: Any = None
    instrument: str | None = None
    via: Any = None
    times: Any = None
    rows: Any = None

    @property
    def arguments(self) -> Config:
        return {name: value for name, value in self if value is not None}

    @property
    def without_files(self) -> "Query":
        return self.model_copy(update=dict.fromkeys(self.FILES))


class Graph(Section):
    edges: str | None = None
    path: str | None = None
    discover: bool = False
    columns: list[str] | None = None


class Dataset(Section, extra="allow"):
    """The other keys are those of `tables.TableSettings`, and those of a built-in data set."""

    name: str = "csv"
    path: str | None = None
    types: Any = None
    noise_variance: Any
    cluster: str | None = None
    person: Literal[False] | str | None = None
    weights: str | None = None
    measured_at: dict[str, NonNegativeFloat] | None = None
    missingness: Reading | dict[str, Reading] | None = None
    randomised: list[str] | None = None
    nested: bool | None = None
    as_is: str | list[str] | None = None
    question: Query | None = None
    where: str | list[str] | None = None
    derive: dict[str, str] | None = None
    counts: str | None = None
    negative_controls: list[str] | None = None
    unit: str | None = None
    time: str | None = None
    stop: str | None = None
    period: PositiveFloat | None = None
    time_unit: Literal["days", "weeks", "months", "years"] | None = None

    @property
    def exposures(self) -> dict[str, str]:
        """The counts that are rates, each with the column of its person-time."""
        entries = self.types.items() if isinstance(self.types, dict) else ()
        return {name: str(each["exposure"]) for name, each in entries if isinstance(each, dict) and "exposure" in each}

    @property
    def is_weighted(self) -> bool:
        return bool(self.weights or self.counts or self.exposures)

    @model_validator(mode="before")
    @classmethod
    def _has_units_for_clusters(cls, stated: Any) -> Any:
        """A long table's units are its clusters, and each site numbers its own."""
        if not isinstance(stated, dict):
            return stated
        if stated.get("unit") is None or stated.get("time") is None:
            for key in (each for each in ("unit", "time", "stop", "period") if stated.get(each) is not None):
                raise ConfigError(f"dataset.{key} is for a long table, which needs both dataset.unit and dataset.time.")
            return stated
        if stated.get("cluster") not in (None, stated["unit"]):
            raise ConfigError("A long table's clusters are its units. Unset dataset.cluster.")
        return stated | {"cluster": stated["unit"], "nested": stated.get("nested") is not False}

    @model_validator(mode="before")
    @classmethod
    def _in_either_spelling(cls, stated: Any) -> Any:
        if not isinstance(stated, dict):
            return stated
        given = (stated.get(key) for key in ("randomised", "randomized"))
        names = [name for each in given if each is not None for name in (each if isinstance(each, list) else [each])]
        return {key: each for key, each in stated.items() if key != "randomized"} | {"randomised": names or None}


class Inputs(Section):
    """The keys that discovery and training have in common."""

    seed: Annotated[int, Field(ge=0, lt=2**63)]
    graph: Graph
    dataset: Dataset
    anchored: Config

    @classmethod
    def of(cls, config: Config) -> Self:
        """Top-level keys that are no field are for the command to check."""
        try:
            return cls.model_validate({name: config[name] for name in cls.model_fields if name in config})
        except ValidationError as error:
            raise ConfigError(_fault(error, cls)) from error


class Settings(Inputs):
    """Everything that a study needs to know besides the tables."""

    TRAINING: ClassVar[set[str]] = {
        *("seed", "holdout", "objective", "federation", "model", "optimizer", "scheduler"),
        *("latents", "critics", "stopping", "intervals", "privacy", "images"),
    }  # the keys that decide the model, which all parties of a study have in common

    output_dir: str | None
    overwrite: bool
    start_from: str | None = None
    check_only: bool
    report: bool
    title: str | None = None
    holdout: Any
    query: Query
    objective: Objective
    federation: Federation
    model: Model
    optimizer: Target
    scheduler: Target
    latents: Latents
    critics: Critics
    stopping: Stopping
    intervals: Intervals
    privacy: Privacy
    deployment: Deployment
    trainer: Hardware
    images: Images
    logger: Config
    callbacks: dict[str, Config | None] | None

    @model_validator(mode="before")
    @classmethod
    def _tunes_where_needed(cls, stated: Any) -> Any:
        """Unless it is stated: for a user's own networks, which grow no terms, and for a callback that waits for it."""
        if (federation := stated.get("federation") or {}).get("tuning_rounds", 0) is not None:
            return stated
        callbacks = [each for each in (stated.get("callbacks") or {}).values() if isinstance(each, dict)]
        watched = any(str(each.get("monitor")).startswith("tuning/") for each in callbacks)
        needed = watched or (stated.get("model") or {}).get("networks")
        return stated | {"federation": federation | {"tuning_rounds": ROUNDS if needed else 0}}

    @model_validator(mode="before")
    @classmethod
    def _counts_epochs_as_rounds(cls, stated: Any) -> Any:
        try:
            rounds = Hardware.model_validate(stated["trainer"]).rounds(stated["federation"]["rounds"])
        except (KeyError, TypeError, ValidationError):  # the fields' own checks say what is wrong
            return stated
        return stated | {
            "federation": stated["federation"] | ({"rounds": rounds} if stated["federation"]["rounds"] != 0 else {})
        }

    @model_validator(mode="before")
    @classmethod
    def _encodes_without_kinds(cls, stated: Any) -> Any:
        """A picture that a pretrained model reads needs kinds only to be drawn."""
        types = (dataset := stated.get("dataset") or {}).get("types")
        if not isinstance(types, dict) or ((stated.get("images") or {}).get("generator") or {}).get("rounds") != 0:
            return stated
        read = (name for name, each in types.items() if isinstance(each, dict) and "encoder" in each)
        undrawn = {name: {"draw": False} | types[name] for name in read if types[name].get("type") == "image"}
        return stated | {"dataset": dataset | {"types": types | undrawn}}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not isinstance(self.holdout, int | float) or not 0 <= self.holdout <= MOST_HELD_OUT:
            raise ConfigError(
                f"holdout={self.holdout!r} can't be used: it is a share of each site's rows, from 0 to {MOST_HELD_OUT}."
            )
        require_compatible(self)
        if (self.query.treatment is None or self.query.outcome is None) and self.query.arguments:
            raise ConfigError("Set both query.treatment and query.outcome, or no key of query.")
        return self

    @property
    def private(self) -> bool:
        return self.privacy.epsilon is not None

    @property
    def classes(self) -> list[str | None]:
        """Those that training imports at a site."""
        named = [*(self.model.networks or {}).values(), *self.images.networks, self.optimizer, self.scheduler]
        return [each.target for each in named]

    @property
    def question(self) -> Query | None:
        """The effect to report after training: the user's, or else the dataset's own."""
        return self.query if self.query.arguments else self.dataset.question


def _fault(error: ValidationError, model: Any) -> str:
    fault = error.errors()[0]
    key, place = ".".join(map(str, fault["loc"])), fault["loc"]
    if fault["type"] == "missing":
        return f'The config has no "{key}". Add it to your config file, or start that from a packaged one\'s defaults.'
    if fault["type"] == "extra_forbidden":
        for name in place[:-1]:
            model = (
                getattr(model.model_fields.get(name), "annotation", Section)
                if hasattr(model, "model_fields")
                else Section
            )
        return f'Nothing reads the setting "{key}"{closest(place[-1], getattr(model, "model_fields", ()))}. Remove it.'
    reason = fault["msg"].removeprefix("Value error, ")
    return f"{'.'.join(map(str, place[:2]))}={fault['input']!r} can't be used: {reason}."
