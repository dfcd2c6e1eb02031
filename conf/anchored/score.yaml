# The arguments of anchored.discover (docs/discovery.md). A null leaves that function's default.
method: score
alpha: null           # the level of the independence tests
variance: null        # of Gaussian noise that was added: one value, or {column: value}
keep: null            # the share of cells that dropout kept: one value, or {column: value}
error_variance: null  # of the measurement error, where it is known
required: []          # [[cause, effect], ...]
forbidden: []         # [[cause, effect], ...]
tiers: []             # [[earliest columns], [later columns], ...]
confounded: []        # pairs with a hidden common cause: [[A, B], ...]
hidden: null          # true allows for undeclared hidden confounders
model: null           # linear, copula or additive; by default the linear one wherever it fits
not_identifiers: []   # columns that measure something, though they look like row or patient numbers
independent_rows: null  # true where the rows are known to be independent, though neighbours are alike
resamples: null       # repeats of the search, for the stability of each edge
