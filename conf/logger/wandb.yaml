# Weights & Biases, beside metrics.csv. It gets the config, the metrics and the report's figures: never a row.
name: wandb
project: fedcm-lightning
entity: null
group: null     # by default, the sweep
run_name: null  # by default, the overrides
tags: []
offline: false
artifact: false     # upload the trained model, without the sites' rows
real_images: false  # upload the real pictures of each site's report too
settings: null  # more of wandb.Settings, such as {x_disable_stats: true}
