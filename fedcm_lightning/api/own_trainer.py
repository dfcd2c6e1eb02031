"""Reading the user's own `Trainer` as `trainer.*` settings, so that both mean the same."""

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from pydantic import ValidationError

from fedcm_lightning.config.trainer import Hardware, refusal
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.federation.callback import FederatedLoop
from fedcm_lightning.training.callbacks import require_supported

UNSET_EPOCHS = 1000  # what Lightning takes when no limit is stated


def hardware_of(trainer: Trainer) -> Hardware:
    strategy, callbacks = trainer.strategy, trainer.callbacks  # type: ignore[attr-defined]
    trial = vars(trainer)["fast_dev_run"]
    if sum(isinstance(each, FederatedLoop) for each in callbacks) != 1:
        raise ConfigError("One callback must average the sites' proxies: Trainer(callbacks=[fedcm.FederatedLoop()]).")
    for each in callbacks:
        require_supported(type(each))
    stated = {
        "overfit_batches": vars(trainer)["overfit_batches"],
        "limit_train_batches": trainer.limit_train_batches != 1.0 and not trial,
        "val_check_interval": trainer.val_check_interval != 1.0,
    }
    for key in filter(stated.get, stated):
        raise ConfigError(refusal(key))
    is_ddp = isinstance(strategy, DDPStrategy) and strategy._start_method == "popen"
    algorithm, device = trainer.gradient_clip_algorithm, strategy.root_device
    read = {
        "accelerator": device.type,
        "device": device.index or 0,
        "devices": trainer.device_ids if device.type == "cuda" else trainer.num_devices,
        "num_nodes": trainer.num_nodes,
        "strategy": "ddp"
        if is_ddp
        else "auto"
        if isinstance(strategy, SingleDeviceStrategy)
        else f"{type(strategy).__name__} as it is set up",
        "precision": trainer.precision,
        "progress_bar": trainer.progress_bar_callback is not None,
        "checkpoint_seconds": 0,
        "max_epochs": None if trainer.max_epochs == UNSET_EPOCHS else trainer.max_epochs,
        "max_steps": trainer.max_steps,
        "min_epochs": trainer.min_epochs,
        "min_steps": trainer.min_steps,
        "fast_dev_run": trial,
        "gradient_clip_val": trainer.gradient_clip_val,
        "gradient_clip_algorithm": algorithm and algorithm.value,
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
    }
    try:
        return Hardware.model_validate(read)
    except ValidationError as error:
        raise ConfigError(
            f"The Trainer's {error.errors()[0]['loc'][0]} can't be used: {error.errors()[0]['msg']}."
        ) from error
