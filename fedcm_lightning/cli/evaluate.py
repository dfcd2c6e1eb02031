"""`fedcm-evaluate`."""

import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from fedcm_lightning.cli.command import command, importing, new_file, warn
from fedcm_lightning.errors import ConfigError, FedcmWarning
from fedcm_lightning.settings import Config

if TYPE_CHECKING:
    import pandas as pd

    from fedcm_lightning.run import Run

TABLES = (".csv", ".tsv", ".parquet")
_EFFECT_KEYS = ("treatment", "outcome", "values", "given", "level", "outcome_range")


@command("evaluate")
def main(config: Config) -> None:
    samples = config["samples"] is not None or config["do"] is not None
    if samples and (stray := [key for key in _EFFECT_KEYS if config[key] is not None]):
        raise ConfigError(f"do= and samples= draw rows, and {stray[0]}= asks for an effect. Run one at a time.")
    if not samples and (config["treatment"] is None or config["outcome"] is None):
        raise ConfigError("Ask for an effect with treatment=X outcome=Y, or for rows with samples=1000 and 'do={X:1}'.")
    out = new_file(config, TABLES if samples or config["curve"] else (".json",))
    page, effects = new_file(config, (".html",), key="report"), []

    with importing():
        from fedcm_lightning.data import write_table
        from fedcm_lightning.loading import load

    run = load(str(config["run"]), config["allow"] or ())
    images = [name for name, kind in run.types.items() if samples and kind.startswith("image")]
    folder = out.with_name(f"{out.stem}_pictures") if out and images else None
    if folder and folder.exists() and not config["overwrite"]:
        raise ConfigError(f"{folder} already exists. Choose another name, or replace its files with overwrite=true.")
    with warnings.catch_warnings(record=True, action="always", category=FedcmWarning) as caught:
        if samples or config["curve"]:
            table = _samples(run, config) if samples else _curve(run, config)
            table = table.assign(**_picture_cells(table, images, folder))
            print(
                f"{len(table):,} rows are in {out}"
                if out
                else table.to_string(index=False, max_rows=None if config["curve"] else 20)
            )
            if out:
                write_table(table, out)
        else:
            effect = run.effect(site=config["site"], **{key: config[key] for key in _EFFECT_KEYS})
            effects.append(effect)
            print(effect, effect.identification, sep="\n")
            if out:
                out.write_text(json.dumps(effect.to_dict(), indent=2, ensure_ascii=False), encoding="utf-8")
    if page:
        from fedcm_lightning.report.standalone import write_report

        write_report(run, page, effects, overwrite=True, site=config["site"])
    warn(dict.fromkeys([*run.warnings, *(str(each.message) for each in caught)]))


def _samples(run: "Run", config: Config) -> "pd.DataFrame":
    rows = {} if config["samples"] is None else {"n": config["samples"]}
    return run.sample(do=config["do"], site=config["site"], seed=config["seed"], **rows)


def _picture_cells(table: "pd.DataFrame", images: list[str], folder: Path | None) -> dict[str, list[str] | str]:
    """The path of each picture, once it is written into `folder`."""
    from fedcm_lightning.data.pictures import write_pictures
    from fedcm_lightning.storage.folder import subfolders

    return {
        name: write_pictures(table[name], folder / safe, folder.parent) if folder else "(a picture)"
        for name, safe in subfolders(images).items()
    }


def _curve(run: "Run", config: Config) -> "pd.DataFrame":
    return run.dose_response(
        **{key: config[key] for key in ("treatment", "outcome", "values", "given", "level", "site")}
    )
