# TensorBoard, beside metrics.csv. It needs `pip install tensorboard`. Any Lightning logger can be named like this.
_target_: lightning.pytorch.loggers.TensorBoardLogger
save_dir: null    # by default, the run folder
name: tensorboard
version: ""
default_hp_metric: false
