"""The same as `fedcm-train`, from a checkout."""

from fedcm_lightning.cli.train import main

if __name__ == "__main__":
    main()
