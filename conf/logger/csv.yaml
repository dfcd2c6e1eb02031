# metrics.csv in the run folder.
name: csv
