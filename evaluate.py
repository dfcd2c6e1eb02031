"""The same as `fedcm-evaluate`, from a checkout."""

from fedcm_lightning.cli.evaluate import main

if __name__ == "__main__":
    main()
