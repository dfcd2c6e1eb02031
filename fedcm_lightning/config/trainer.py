"""`trainer.*`: the arguments of Lightning's `Trainer`, and why some have no meaning for a federated study."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from fedcm_lightning.config.section import Config, Section
from fedcm_lightning.errors import ConfigError

MOST_JOBS_PER_GPU = 24
ROUNDS = 40

TimeUnit = Literal["weeks", "days", "hours", "minutes", "seconds", "milliseconds"]

_ONE_BATCH = "an epoch is a round, and has that round as its only batch"
_NO_LOOP = "there is no loop for testing or predicting. Ask the run its questions, or set holdout"

REFUSED = {
    "barebones": "the averaging and the checks of each round are callbacks",
    "callbacks": "callbacks are named as in +callbacks.NAME._target_=CLASS",
    "default_root_dir": "all files go to output_dir",
    "enable_autolog_hparams": "the loggers always get the whole config",
    "limit_predict_batches": _NO_LOOP,
    "limit_test_batches": _NO_LOOP,
    "limit_train_batches": f"{_ONE_BATCH}. Set federation.local_steps",
    "limit_val_batches": "each round brings its own held-out loss, of one batch",
    "logger": "loggers are chosen as in logger=wandb",
    "model_registry": "logger.artifact=true uploads the model, without the sites' rows",
    "num_sanity_val_steps": "the first round's held-out loss comes before its first step",
    "overfit_batches": "an update from a few rows would give those rows away",
    "plugins": "the cluster is detected, and trainer.precision sets the precision",
    "reload_dataloaders_every_n_epochs": "the sites' rows stay the same for the length of a study",
    "sync_batchnorm": "a batch norm's statistics would mix the sites",
    "use_distributed_sampler": "whole sites are dealt to the processes, so no rows need to be",
    "val_check_interval": f"{_ONE_BATCH}. Set trainer.check_val_every_n_epoch",
}

CHOICES = {
    "accelerator": (("cpu", "gpu", "auto"), "the sums behind an answer need the float64 of a CPU or of CUDA"),
    "strategy": (("auto", "ddp"), "the others shard one large model, or train in processes that return only weights"),
    "precision": (("32-true", "bf16-mixed", "16-mixed"), "the weights and the rows are always float32"),
}


def refusal(key: str) -> str:
    return f"trainer.{key} can't be used, since {REFUSED[key]}."


class Hardware(Section):
    """Ours, then the arguments of Lightning's `Trainer`. None stands for Lightning's default."""

    # Those that change what a site's steps compute; what is shown or kept; and those that Lightning reads by itself.
    STEPPING: ClassVar[set[str]] = {"gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches"}
    SHOWN: ClassVar[set[str]] = {"enable_checkpointing", "enable_progress_bar", "enable_model_summary"}
    PASSED_ON: ClassVar[set[str]] = {
        *("check_val_every_n_epoch", "log_every_n_steps", "deterministic", "benchmark"),
        *("inference_mode", "profiler", "detect_anomaly"),
    }

    accelerator: str
    device: NonNegativeInt
    precision: str = "32-true"  # as it was for a file that has no such key
    jobs_per_gpu: Annotated[int, Field(ge=1, le=MOST_JOBS_PER_GPU)] = 1
    progress_bar: bool
    checkpoint_seconds: NonNegativeFloat

    devices: int | list[NonNegativeInt] | Literal["auto"] | None = None
    num_nodes: PositiveInt | None = None
    strategy: str | None = None
    max_epochs: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    min_epochs: NonNegativeInt | None = None
    min_steps: NonNegativeInt | None = None
    max_time: Annotated[str, Field(pattern=r"^\d+:\d+:\d+:\d+$")] | dict[TimeUnit, NonNegativeFloat] | None = None
    fast_dev_run: bool | NonNegativeInt | None = None
    gradient_clip_val: NonNegativeFloat | None = None
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    accumulate_grad_batches: PositiveInt | None = None
    check_val_every_n_epoch: PositiveInt | None = None
    log_every_n_steps: PositiveInt | None = None
    enable_checkpointing: bool | None = None
    enable_progress_bar: bool | None = None
    enable_model_summary: bool | None = None
    deterministic: bool | Literal["warn"] | None = None
    benchmark: bool | None = None
    inference_mode: bool | None = None
    profiler: Literal["simple", "advanced", "pytorch"] | None = None
    detect_anomaly: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_one_spelling(cls, stated: Any) -> Any:
        if not isinstance(stated, dict):
            return stated
        for key in stated.keys() & REFUSED.keys():
            raise ConfigError(refusal(key))
        short = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed", "cuda": "gpu"}
        chosen = {key: short.get(str(each), each) for key, each in stated.items() if key in CHOICES and each}
        for key, each in chosen.items():
            if each not in (choices := CHOICES[key])[0]:
                raise ConfigError(
                    f"trainer.{key}={each} can't be used, since {choices[1]}. Choose {', '.join(choices[0])}."
                )
        return stated | chosen | {key: None for key in ("max_epochs", "max_steps") if stated.get(key) == -1}

    @property
    def stated(self) -> Config:
        """Lightning's arguments that are set."""
        return {key: each for key, each in self if each is not None and type(self).model_fields[key].default is None}

    @classmethod
    def plain(cls) -> "Hardware":
        return cls(accelerator="cpu", device=0, progress_bar=False, checkpoint_seconds=0)

    @property
    def fewest_rounds(self) -> int:
        return max(self.min_epochs or 0, self.min_steps or 0)

    def rounds(self, stated: int | None) -> int | None:
        """`federation.rounds` within the limits on epochs and steps, each of which is a round."""
        most = min(filter(None, (stated, self.max_epochs, self.max_steps)), default=None)
        return most or (max(ROUNDS, self.fewest_rounds) if self.fewest_rounds else None)
