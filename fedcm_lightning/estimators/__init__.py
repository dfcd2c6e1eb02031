"""From an estimand to its estimate, by sums over the sites."""
