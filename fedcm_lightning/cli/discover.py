"""`fedcm-discover`."""

from fedcm_lightning.cli.command import command, new_file, warn
from fedcm_lightning.settings import Config


@command("discover")
def main(config: Config) -> None:
    out, plot = new_file(config), new_file(config, (".png", ".svg", ".pdf"), key="plot")

    from fedcm_lightning.training.discovery import discover
    from fedcm_lightning.training.sources import read_source

    result = discover(config, read_source(config, graph=None).tables)
    print(f"{result.to_text()}Error variance: {result.error_variance:.4g}")
    if result.stability is not None:
        print(result.stability.to_string(index=False))
    warn(result.warnings)
    if out:
        out.write_text(result.to_text(), encoding="utf-8")
    if plot:
        result.plot().savefig(plot)
