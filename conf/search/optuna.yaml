# @package _global_
# Search for the settings with the least held-out loss. A key on the command line fixes a setting, or gives its range.
defaults:
  - override /hydra/sweeper: optuna
  - override /hydra/hydra_logging: default  # it prints the best settings

hydra:
  mode: MULTIRUN
  hydra_logging:
    loggers:
      alembic: {level: WARNING}
  sweeper:
    n_trials: 20
    n_jobs: 4               # trials that are proposed together, and that a launcher can run side by side
    max_failure_rate: 0.99  # go on unless all of them fail
    sampler:
      seed: 0
    params:
      federation.lr: tag(log, interval(0.003, 0.1))
      federation.rounds: choice(20, 40, 80)
      model.components: range(1, 5)

report: false
