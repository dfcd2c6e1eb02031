"""The arguments of Lightning's `Trainer` that have no meaning for a federated study, each with the reason."""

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
