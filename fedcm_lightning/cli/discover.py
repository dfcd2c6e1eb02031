"""`fedcm-discover`."""

import shlex

from fedcm_lightning.cli.command import command, new_file, warn
from fedcm_lightning.settings import Config


@command("discover")
def main(config: Config) -> None:
    out, plot = new_file(config), new_file(config, (".png", ".svg", ".pdf"), key="plot")

    from fedcm_lightning.training.discovery import discover, graph_of
    from fedcm_lightning.training.sources import read_source

    result = discover(config, read_source(config, graph=None).tables)
    print(f"{result.to_text()}Error variance: {result.error_variance:.4g}")
    if result.stability is not None:
        print(result.stability.to_string(index=False))
    warn(result.warnings)
    if out:
        graph = graph_of(config, result)
        out.write_text(graph.to_text(), encoding="utf-8")
        print(f"To train on it, give fedcm-train: graph=file {shlex.quote(f'graph.path={out}')} {graph.advice}")
    if plot:
        result.plot().savefig(plot)
