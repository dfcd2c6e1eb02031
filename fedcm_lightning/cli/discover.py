"""`fedcm-discover`."""

import shlex

from fedcm_lightning.cli.command import command, new_file, warn
from fedcm_lightning.settings import Config, Inputs


@command("discover")
def main(config: Config) -> None:
    out, plot = new_file(config), new_file(config, (".png", ".svg", ".pdf"), key="plot")

    from fedcm_lightning.discovery import as_comment, discover, noise_settings, require_known_options
    from fedcm_lightning.sources import read_source

    require_known_options(settings := Inputs.of(config))
    result = discover(settings, read_source(settings, graph=None).tables)
    print(f"{result.to_text()}Error variance: {result.error_variance:.4g}")
    if result.stability is not None:
        print(result.stability.to_string(index=False))
    warn(result.warnings)
    if out:
        advice = noise_settings(settings, result.noise_variance)
        out.write_text(result.to_text() + as_comment(advice), encoding="utf-8")
        print(f"To train on it, give fedcm-train: graph=file {shlex.quote(f'graph.path={out}')} {advice}")
    if plot:
        result.plot().savefig(plot)
