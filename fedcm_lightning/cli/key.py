"""`fedcm-key`."""

from pathlib import Path

from fedcm_lightning.cli.command import command
from fedcm_lightning.config.section import Config
from fedcm_lightning.errors import ConfigError


@command("key")
def main(config: Config) -> None:
    from fedcm_lightning.privacy.encryption import write_key

    if (path := Path(str(config["out"])).expanduser()).exists():
        raise ConfigError(f"{path} already exists. Set out= to another name: a key is never overwritten.")
    print(f"{path} holds the key {write_key(path)}.")
    print("Hand it to the other sites by a way that the coordinator can't read, and name it as `key` in policy.yaml.")


if __name__ == "__main__":
    main()
