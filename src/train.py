"""The same as `onward train`. Read on in onward/commands/launch/training.py."""

import sys

try:
    from onward.cli import main
except ModuleNotFoundError as error:
    sys.exit(f"Error: {error}.\nFix: run `make install`, then `source .venv/bin/activate`.")

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
