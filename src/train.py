"""`python src/train.py key=value ...` is `onward train`. Read on in onward/commands/train.py."""

import sys

from onward.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
