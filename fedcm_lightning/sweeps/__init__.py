"""Many runs: scoring each, keeping track of the jobs, and summarising them."""
