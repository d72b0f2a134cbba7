"""`python -m onward`, which is how torchrun starts an installed package."""

import sys

from onward.cli import main

if __name__ == "__main__":
    sys.exit(main())
