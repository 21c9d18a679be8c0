"""`python -m tokentide` is the `tokentide` command."""

import sys

from tokentide.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
