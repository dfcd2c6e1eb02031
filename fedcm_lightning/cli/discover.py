"""`fedcm-discover`."""

import shlex

from fedcm_lightning.cli.command import command, new_file, warn
from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Inputs


@command("discover")
def main(config: Config) -> None:
    out, plot = new_file(config), new_file(config, (".png", ".svg", ".pdf"), key="plot")

    from fedcm_lightning.data.sources import read_source
    from fedcm_lightning.tables import discovery

    discovery.require_known_options(settings := Inputs.of(config))
    tables = read_source(settings, graph=None).tables
    summaries = {site: discovery.summary_of(settings, site, table) for site, table in tables.items()}
    result = discovery.discover(settings, summaries)
    print(f"{result.to_text()}Error variance: {result.error_variance:.4g}")
    print(f"Model: {result.model}, on {result.rows:,} rows")
    if result.pag is not None:
        print("Partial ancestral graph:", *(f"  {a} {edge} {b}" for a, edge, b in result.pag), sep="\n")
    if result.stability is not None:
        print(result.stability.to_string(index=False))
    warn([*result.warnings, *[discovery.NO_CONFOUNDERS] * (result.pag is None)])
    if out:
        advice = discovery.noise_settings(settings, result.noise_variance)
        out.write_text(result.to_text() + discovery.as_comment(advice), encoding="utf-8")
        print(f"To train on it, give fedcm-train: graph=file {shlex.quote(f'graph.path={out}')} {advice}")
        print("Its edges then count as known. With graph=discovered, intervals also cover the graphs that fit as well.")
    if plot:
        result.plot().savefig(plot)
