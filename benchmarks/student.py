"""Trains a teacher, its student and the same network alone, and exports both in 8 bits.

    python -m benchmarks.student FOLDER [key=value ...]

The settings are for the two small models. Keep the machine otherwise idle.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KEPT = re.compile(r"^  ((?:int8|fp16) \w+)(?: \(kept\))? +(\S+ MB) +(\S+) +(\S+ ms)$", re.MULTILINE)


def onward(*words: str) -> str:
    done = subprocess.run([sys.executable, "-m", "onward", *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"onward {' '.join(words)} failed:\n{done.stderr}")
    return done.stdout


def trained(run: Path, *words: str) -> list[str]:
    started = time.monotonic()
    onward("train", *words, f"run_dir={run}")
    accuracy = json.loads((run / "summary.json").read_text())["metrics"]["val/acc"]
    return [run.name, f"{time.monotonic() - started:.0f} s", f"{accuracy:.3f}"]


def main(folder: str, *settings: str) -> None:
    print("| model | training | val/acc | export | size | its val/acc | an image |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        teacher, data = Path(scratch, "teacher"), f"data.root={folder}"
        print(f"| {' | '.join(trained(teacher, data))} | | | | |", flush=True)
        for name, own in (("student", [f"teacher={teacher}"]), ("alone", [])):
            cells = trained(run := Path(scratch, name), data, "model=mobilenet", *own, *settings)
            output = onward("export", f"run_dir={run}", "quantize=int8", f"output={run}-int8")
            print(f"| {' | '.join([*cells, *KEPT.findall(output)[-1]])} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
