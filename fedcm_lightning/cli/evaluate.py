"""`fedcm-evaluate`."""

import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from fedcm_lightning.cli.command import command, importing, new_file, warn
from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Query
from fedcm_lightning.errors import ConfigError, FedcmWarning
from fedcm_lightning.findings import abridged

if TYPE_CHECKING:
    import pandas as pd

    from fedcm_lightning.run.run import Run

TABLES = (".csv", ".tsv", ".parquet")
_WHO = {"treatment", "outcome", "values", "level", "cause"}
_READS = {  # the keys that each kind of question reads, with its name in an error
    "counterfactual": ({"rows", "do"}, "do= with rows= asks for counterfactuals"),
    "samples": ({"do", "samples"}, "do= and samples= draw rows"),
    "individual_effects": ({*_WHO, "rows", "scale", "at"}, "rows= asks for each row's effect"),
    "survival": ({*_WHO, "times", "given", "population"}, "times= asks for survival curves"),
    "dose_response": ({*_WHO, "curve", "at", "given", "population"}, "curve=true asks for a curve"),
    "effect_modifiers": ({*_WHO, "modifiers", "at"}, "modifiers=true asks for the effect in subgroups"),
    "median_survival": ({*_WHO, "median", "given", "population"}, "median=true asks for median survival"),
    "subgroups": ({*_WHO, "by", "given", "scale", "at"}, "by= asks for the effect in stated subgroups"),
    "effect": ({*Query.model_fields, "manuscript", "by"}, ""),
}

_SWITCHES = ("curve", "modifiers", "median", "manuscript")


@command("evaluate")
def main(config: Config) -> None:
    kind, stated = _question(config)
    samples, site = kind == "samples", config["site"]
    out = new_file(config, (".json",) if kind == "effect" else TABLES)
    page, effects = new_file(config, (".html",), key="report"), []

    paper = Path(str(config["manuscript"])) if config["manuscript"] else None
    if paper and paper.exists() and not (paper.is_dir() and (config["overwrite"] or not any(paper.iterdir()))):
        raise ConfigError(f"{paper} already exists. Choose another name, or replace its files with overwrite=true.")

    with importing():
        from fedcm_lightning.api.loading import load
        from fedcm_lightning.run.queries import effect_of
        from fedcm_lightning.tables import write_table

    run = load(str(config["run"]), config["allow"] or (), str(config["device"]))
    images = [name for name, kind in run.types.items() if samples and kind.startswith("image")]
    folder = out.with_name(f"{out.stem}_pictures") if out and images else None
    if folder and folder.exists() and not config["overwrite"]:
        raise ConfigError(f"{folder} already exists. Choose another name, or replace its files with overwrite=true.")
    with warnings.catch_warnings(record=True, action="always", category=FedcmWarning) as caught:
        if kind != "effect":
            table = _samples(run, config) if samples else getattr(run, kind)(site=site, **stated)
            table = table.assign(**_picture_cells(table, images, folder))
            shown = table.to_string(index=False, max_rows=20 if samples or "rows" in stated else None)
            print(f"{len(table):,} rows are in {out}" if out else shown)
            if out:
                write_table(table, out)
        else:
            by = stated.pop("by", None)
            effect = effect_of(run, Query.model_construct(**stated), site)
            effects.append(effect)
            print(effect, effect.identification, *filter(None, [effect.sensitivity]), sep="\n")
            if out:
                out.write_text(json.dumps(effect.to_dict(), indent=2, ensure_ascii=False), encoding="utf-8")
            if paper:
                from fedcm_lightning.report.paper import manuscript

                groups = run.subgroups(by=by, site=site, **stated) if by else None
                manuscript(run, effect, groups).save(paper, overwrite=True)
                print(f"The tables, figures and methods are in {paper}")
    if page:
        from fedcm_lightning.report.standalone import write_report

        write_report(run, page, effects, overwrite=True, site=site)
    warn([*abridged(run.warnings), *(str(each.message) for each in caught)])


def _samples(run: "Run", config: Config) -> "pd.DataFrame":
    rows = {} if config["samples"] is None else {"n": config["samples"]}
    return run.sample(do=config["do"], site=config["site"], seed=config["seed"], **rows)


def _picture_cells(table: "pd.DataFrame", images: list[str], folder: Path | None) -> dict[str, list[str] | str]:
    """The path of each picture, once it is written into `folder` in the place of any earlier sample's."""
    from fedcm_lightning.storage.folder import subfolders
    from fedcm_lightning.tables.pictures import write_pictures

    earlier = [path for safe in subfolders(images).values() for path in (folder / safe).glob("*.png")] if folder else []
    for path in (each for each in earlier if each.stem.isdigit()):
        path.unlink()
    return {
        name: write_pictures(table[name], folder / safe, folder.parent) if folder else "(a picture)"
        for name, safe in subfolders(images).items()
    }


def _question(config: Config) -> tuple[str, Config]:
    """Its kind, and its arguments."""
    keys = [*Query.model_fields, "do", "samples", "by"]
    stated = {key: config[key] for key in keys if config.get(key) is not None}
    asked = {*stated, *(key for key in _SWITCHES if config.get(key))}
    signs = {
        "counterfactual": {"do", "rows"} <= asked,
        "samples": asked & {"do", "samples"},
        "individual_effects": "rows" in asked,
        "survival": "times" in asked,
        "dose_response": "curve" in asked,
        "effect_modifiers": "modifiers" in asked,
        "median_survival": "median" in asked,
        "subgroups": "by" in asked and "manuscript" not in asked,
    }
    kind = next(filter(signs.get, signs), "effect")
    reads, name = _READS[kind]
    if stray := [key for key in (*keys, *_SWITCHES) if key in asked - reads]:
        raise ConfigError(f"{name}, and {stray[0]}= asks for something else. Run one at a time.")
    if "treatment" in reads and not {"treatment", "outcome"} <= asked:
        raise ConfigError("Ask for an effect with treatment=X outcome=Y, or for rows with samples=1000 and 'do={X:1}'.")
    return kind, stated
