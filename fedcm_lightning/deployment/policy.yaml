# What this site will do. It is read again for every request, and it never leaves this machine.
dataset:
  path: null          # this site's table, from this folder; the other reading settings (missing, rename, ...) go here too
  database: null      # or else a DuckDB file, or a postgresql:// address, which is only read...
  query: null         # ...with this SELECT, or the one in this .sql file
  person: null        # where a person may have several rows, the column that says whose each is
columns: null         # the columns that a study may read and summarise: a list, or all. It has no default.
approval: each        # each study and question waits for fedcm-approve; none approves whatever this policy allows
share: []             # the columns whose mechanisms may be sent: a list, or all
discovery: false      # whether the covariances of those columns may be sent, to discover a graph
checks: true          # whether losses and the sums behind the study's warnings may be sent
answers: false        # whether this site adds its sums to the answers that the coordinator asks for
allow: []             # the classes that a study may name, beside the package's and torch's optimisers: [mine.Net]
encoders: []          # the pretrained models that a study may load: [sentence-transformers/all-MiniLM-L6-v2]
smallest_count: 5     # the fewest people that a label, a count, a moment or any other sum may rest on
budget: null          # {epsilon: 3, delta: 1.0e-5} admits only private studies, up to this total over all of them
key: null             # the sites' key for secure aggregation: a file from fedcm-key, outside this folder
secure_aggregation: true  # false also admits studies in which the coordinator reads this site's own updates
fewest_sites: 2       # the fewest sites that such a sum may be over
keep_payloads: false  # keep the exact bytes of every message in sent/, beside sent.jsonl
