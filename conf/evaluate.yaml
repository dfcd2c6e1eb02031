# Ask a trained run for an effect, a curve, counterfactuals or samples.
defaults:
  - _self_
  - quiet_hydra

run: ???              # the run folder, or a checkpoint
device: cpu           # or cuda, for effects and samples
allow: []             # the classes of your own that the run may import: [mine.Net]
site: null            # one site, or a list; by default all, mixed by row count
out: null             # .json for an effect; .csv, .tsv or .parquet for anything else
report: null          # .html: the run's report, with this effect in it
manuscript: null      # a folder for the effect's tables, figures and methods
overwrite: false      # replace those files if they exist

treatment: null       # a name, or a list of names
outcome: null
values: null          # [before,after]; by default a binary treatment's two levels
given: null           # a subgroup: {sex: 1, age: {min: 65}, ward: [icu, ccu]}
level: null           # the level of a categorical outcome whose probability is meant
outcome_range: null   # [low,high]: what a continuous outcome could be, for bounds
scale: null           # difference, ratio or odds_ratio; for a time to an event also rmst or hazard_ratio
at: null              # the time by which an event has happened
cause: null           # one of several competing causes; by default any
population: null      # a file with the covariates of other people, whom the answer is then for
instrument: null      # a variable that moves the treatment; the answer is for those whom it moves
via: null             # a mediator, or a list: also give the direct and the indirect effect
times: null           # give the risk by each of these times instead of a contrast
rows: null            # a file: give each row's effect, or with `do` its counterfactual
modifiers: false      # give the effect in the groups of each covariate
by: null              # give the effect in these subgroups, with a test of interaction: {sex: null, age: [65]}
median: false         # give the time by which half have had the event
curve: false          # give the outcome's mean at each of `values` instead of a contrast

samples: null         # the number of rows to draw
do: null              # interventions for the samples or the counterfactuals: {Z: 1}
seed: 0
