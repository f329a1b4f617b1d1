"""Make `python -m mps_transforms` run the `mps-transforms` command."""

import sys

from ._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
