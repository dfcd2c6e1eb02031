"""What a study talks to: a `Federation` of sites that hold the rows, train on them and release `Statistic`s."""
