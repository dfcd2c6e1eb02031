"""`fedcm-provision`."""

from pathlib import Path

from fedcm_lightning.cli.command import command
from fedcm_lightning.config.section import Config
from fedcm_lightning.errors import ConfigError


@command("provision")
def main(config: Config) -> None:
    from fedcm_lightning.deployment.kits import provision

    if not isinstance(config["sites"], list):
        raise ConfigError("List the sites' names, as in 'sites=[north,south]'.")
    sites = [str(site) for site in config["sites"]]
    for party, folder in provision(sites, str(config["host"]), config["port"], Path(str(config["out"]))).items():
        print(f"{party}: {folder}")
    print("Each kit holds a private key. Hand it to its owner alone, and keep no copy.")


if __name__ == "__main__":
    main()
