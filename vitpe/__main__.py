"""`python -m vitpe`, which runs the command line."""

import sys

from vitpe.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
