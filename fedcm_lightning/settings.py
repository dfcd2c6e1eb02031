"""The typed settings that Hydra's config becomes. Their defaults and meanings stand in `conf/`."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from fedcm_lightning.errors import ConfigError

Config = dict[str, Any]
Widths = Annotated[list[Annotated[int, Field(gt=0, le=4096)]], Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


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
    algorithm: Literal["fedavg", "fedprox"]
    proximal: NonNegativeFloat
    tuning_rounds: NonNegativeInt
    rounds: PositiveInt
    local_steps: PositiveInt
    site_fraction: Annotated[float, Field(gt=0, le=1)]
    lr: PositiveFloat
    batch_size: PositiveInt


class Model(Section):
    hidden: Widths
    components: Annotated[int, Field(gt=0, le=32)]
    latent_classes: Annotated[int, Field(ge=2, le=256)]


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
    replicas: Annotated[int, Field(ge=0, le=1000)]

    @model_validator(mode="after")
    def _can_give_a_spread(self) -> "Intervals":
        if self.replicas == 1:
            raise ValueError("replicas must be 0 (no intervals) or at least 2")
        return self


class ImageNetwork(Section):
    rounds: PositiveInt
    lr: PositiveFloat
    network: Config


class ImageCritic(Section):
    weight: NonNegativeFloat
    lr: PositiveFloat
    network: Config


class ImageStyles(ImageNetwork):
    width: Annotated[int, Field(gt=0, le=4096)]
    hidden: Widths


class Images(Section):
    size: Annotated[int, Field(ge=8, le=512)]
    kinds: Annotated[int, Field(ge=3, le=256)]
    batch_size: PositiveInt
    local_steps: PositiveInt
    encoder: ImageNetwork
    generator: ImageNetwork
    critic: ImageCritic
    styles: ImageStyles


class Hardware(Section):
    accelerator: Literal["cpu", "gpu"]
    device: NonNegativeInt
    progress_bar: bool
    checkpoint_seconds: NonNegativeFloat


class Privacy(Section):
    epsilon: Annotated[float, Field(ge=0.05, le=100)] | None
    delta: Annotated[float, Field(ge=1e-12, le=0.01)]
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    clip: PositiveFloat


class Deployment(Section):
    kit: str | None
    min_sites: PositiveInt
    patience: PositiveFloat
    give_up: PositiveFloat


class Settings(Section):
    """Everything that training needs to know besides the graph and the tables."""

    seed: Annotated[int, Field(ge=0, lt=2**63)]
    objective: Objective
    federation: Federation
    model: Model
    latents: Latents
    critics: Critics
    intervals: Intervals
    privacy: Privacy
    deployment: Deployment
    trainer: Hardware
    images: Images | None = None
    stopping: Stopping | None = None

    @classmethod
    def of(cls, config: Config) -> "Settings":
        try:
            return cls.model_validate({name: config[name] for name in cls.model_fields if name in config})
        except ValidationError as error:
            fault = error.errors()[0]
            key, reason = ".".join(map(str, fault["loc"][:2])), fault["msg"].removeprefix("Value error, ")
            raise ConfigError(f"{key}={fault['input']!r} can't be used: {reason}.") from error
