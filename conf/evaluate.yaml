# Ask a trained run for an effect, a dose-response curve or samples.
defaults:
  - _self_
  - quiet_hydra

run: ???              # the run folder
allow: []             # the classes of your own that the run may import: [mine.Net]
site: null            # one site; by default all, mixed by row count
out: null             # .json for an effect; .csv, .tsv or .parquet for a curve or samples
report: null          # .html: the run's report, with this effect in it
overwrite: false      # replace those files if they exist

treatment: null       # a name, or a list of names
outcome: null
values: null          # [before,after]; by default a binary treatment's two levels
given: null           # a condition: {sex: 1}
level: null           # the level of a categorical outcome whose probability is meant
outcome_range: null   # [low,high]: what a continuous outcome could be, for bounds
curve: false          # give the outcome's mean at each of `values` instead of a contrast

samples: null         # the number of rows to draw
do: null              # interventions for the samples: {Z: 1}
seed: 0
