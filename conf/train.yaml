# Train a federated deep causal model. docs/runs.md explains the groups.
defaults:
  - _self_
  - graph: frontdoor
  - dataset: example
  - anchored: score
  - objective: hybrid
  - trainer: cpu
  - logger: csv
  - images: conv
  - quiet_hydra
  - experiment: null
  - search: null
  - launcher: null
  - debug: null

seed: 0
output_dir: null    # the run folder; by default a new one under runs/, and none from Python
overwrite: false    # replace the run that output_dir holds
start_from: null    # a finished run or a checkpoint of the same study, whose weights go on training
check_only: false   # stop after the check of the tables
report: true        # write report.html into the run folder
title: null         # of the study, for its report
holdout: 0.0        # the share of each site's rows that is kept from training, to score the run on

dataset:
  noise_variance: null  # of Gaussian noise in the readings: one value or {column: value}
  cluster: null         # the column that groups dependent rows: patient, ward, village
  nested: null          # true if equal cluster names at two sites are different clusters, false if one; found if null
  person: null          # the column that says whose row it is; null takes the cluster, and false each row, for a person
  weights: null         # the column of sampling weights
  measured_at: null     # when columns were measured, on the clock of the time to an event: {dose2: 90}
  missingness: null     # random or informative, for all covariates or by column; null gives both answers if they differ
  randomised: null      # the treatments that were assigned at random: [arm]
  randomized: null      # the same
  where: null           # who is eligible, as an SQL expression over the sites' columns: 'age >= 18 AND egfr > 30'
  derive: null          # new columns, the same way: {bmi: 'kg / (m * m)'}
  counts: null          # the column that says how many people a row stands for
  negative_controls: null  # outcomes that the treatment can't cause: [a, b, c]
  unit: null            # of a long table: the column of the person...
  time: null            # ...and that of the time at which a row's period starts
  stop: null            # of start and stop rows: the column of the time at which a row ends
  period: null          # a period's length; by default the shortest step between two rows
  time_unit: null       # days, weeks, months or years, for a report's axes and person-years
  as_is: null           # columns and sites to take as they stand, where the check finds two readings of them

query:              # an effect to print, log and report after training; conf/evaluate.yaml explains the keys
  treatment: null
  outcome: null
  values: null
  given: null
  level: null
  outcome_range: null
  scale: null
  at: null
  cause: null
  population: null
  instrument: null
  via: null         # also splits the effect into its direct and indirect parts
  times: null       # also writes survival.csv
  rows: null        # also writes individual_effects.csv

federation:
  engine: simulation  # or flare: each site in its own process, as in a deployment
  share: all          # the variables whose mechanisms are shared: a list, all, or [] for no federation
  accept_offer: false # go on with the minimal superset when `share` splits a c-component
  site_effects: auto  # being at a site may cause any variable; none: it doesn't
  algorithm: fedavg   # or fedprox, or fedopt
  proximal: 0.1       # fedprox only: the pull toward the last average
  server_lr: 1.0      # fedopt only: the coordinator's step along the sites' mean change
  server_momentum: 0.5
  tuning_rounds: null # that choose each network's decay on held-out rows; null is 0, or 40 for your own networks
  rounds: null        # that fit the proxies; null is 10 if all start solved, 60 if many cells are drawn, or else 40
  local_steps: 5
  site_fraction: 1.0  # the share of sites that take part in a round
  lr: 0.04
  batch_size: 256     # per site; it grows with the square root of the rows beyond 4,096

model:
  hidden: [32, 32]    # the layers of each generator's perceptron
  bends: 16           # cosines in the curve of each numeric input; 0 leaves curves to the perceptron
  deep_covariates: 6  # the later columns in a block of covariates get the linear mechanism; null: none do
  components: 3       # normals in the mixture of a numeric column
  latent_classes: 16  # classes of a hidden confounder; confounders that overlap share them out
  mechanisms: null    # by column, another mechanism than the default: {Y: flow}
  networks: null      # by column, your own torch module: {Y: {_target_: mine.Net}}; see docs/extending.md

optimizer:            # of the proxies: a torch optimiser and its arguments; null is Adam
  _target_: null

scheduler:            # a torch scheduler of its rate, stepped once a round; null falls to zero along a cosine
  _target_: null

callbacks: null       # Lightning callbacks by name: {stop: {_target_: mine.Callback}}

latents:              # fitting confounded components to the proxies by likelihood
  steps: 400
  lr: 0.05

critics:              # training the whole model against its critics
  hidden: [32, 32]
  steps: 20
  lr: 0.01
  generator_lr: 0.0005

stopping:             # end the proxies' and the latents' stages before their rounds are used up
  patience: 20        # when this many rounds have gained less than the tolerance; 0 never does
  tolerance: 1.0e-4   # nats a row

intervals:
  folds: 6            # for cross-fitting the doubly robust answers; 0 leaves the model's own, with a bootstrap
  replicas: null      # of the bootstrap; null trains 15 where some answers need them; 0 gives no intervals at all

privacy:              # see docs/privacy.md
  secure_aggregation: true  # the coordinator reads sums over the sites; a simulation adds them without encrypting
  smallest_count: 5   # in a simulation, the fewest people behind anything that leaves a site; a real site sets its own
  epsilon: null       # of differential privacy for each site's rows; null is off
  delta: 1.0e-5
  sample_rate: 0.1    # for mechanisms that learn from rows: each row's chance to be in a step
  clip: 2.0           # and the longest gradient that one row can give one mechanism

deployment:           # fedcm-launch, and federation.engine=flare
  kit: null           # the coordinator's kit, for fedcm-launch
  min_sites: 1        # the fewest sites that a round may rest on
  patience: 120       # seconds that the others wait for a slow site, once min_sites have answered
  give_up: 3600       # seconds to wait for min_sites
