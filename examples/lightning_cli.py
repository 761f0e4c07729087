"""Configure vitpe's module and datamodule from YAML and flags, with Lightning's own command line.

python lightning_cli.py fit --config lightning_cli.yaml --data.dataset PHOTOS --model.model.num_classes N
"""

from lightning.pytorch.cli import ArgsType, LightningCLI

import vitpe


def main(args: ArgsType = None) -> None:
    """Run fit, validate or test."""
    LightningCLI(vitpe.Classifier, vitpe.ImageDataModule, args=args)


if __name__ == "__main__":
    main()
