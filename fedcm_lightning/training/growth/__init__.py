"""Growing each proxy's terms, and solving for them, from sums over the rows. docs/method.md describes it."""
