"""`python train.py --config vit_small.yaml` is `vitpe train --config vit_small.yaml`."""

import sys

from vitpe.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
