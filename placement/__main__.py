"""`python -m placement`, the same as the `placement` command."""

import sys

from placement.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
