"""`fedcm-summarise`."""

from pathlib import Path

from fedcm_lightning.cli.command import command, new_file, warn
from fedcm_lightning.config.section import Config


@command("summarise")
def main(config: Config) -> None:
    from fedcm_lightning.sweeps.summary import SweepSummary
    from fedcm_lightning.tables import write_table

    sweep = Path(str(config["sweep"]))
    summary = SweepSummary.of(sweep, config["metric"])
    tables = {"table.csv": summary.table(), "jobs.csv": summary.jobs, "bounds.csv": summary.bounds()}
    print(summary.figure.title)
    print(tables["table.csv"].to_string(index=False, na_rep="", float_format="{:.4g}".format))
    left_out = summary.jobs.drop(summary.finished.index)
    warn(f"Job {job.job} is left out: {job.error or 'it has not finished.'}" for job in left_out.itertuples())
    warn(f"Job{'s' * (len(jobs) > 1)} {', '.join(jobs)}: {note}" for note, jobs in summary.warnings().items())

    folder = sweep / "summary" if config["out"] is None else Path(str(config["out"]))
    for name in (*tables, "plot.png"):
        new_file(config | {"out": folder / name})
    from fedcm_lightning.sweeps.plots import save_plot

    for name, table in tables.items():
        if len(table):
            write_table(table, folder / name)
        else:
            (folder / name).unlink(missing_ok=True)  # an earlier summary's
    save_plot(summary, folder / "plot.png")
    print(f"\nThe tables and the plot are in {folder}")


if __name__ == "__main__":
    main()
