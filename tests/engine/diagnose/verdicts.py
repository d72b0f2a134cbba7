"""Running the doctor, or a run that the guard stops, and reading what they found."""

import json
import re
import shlex


def doctor(onward, *words, status=0):
    output = onward("doctor", *words, "output=found.json", status=status).output
    assert "Traceback" not in output
    found = json.loads((onward.cwd / "found.json").read_text())
    return found, [finding for finding in found["findings"] if finding["severity"] != "ok"]


def stopped(onward, *words, run="run", on=None):
    output = onward("train", *words, f"run_dir={run}", on=on, status=1).output
    assert "Traceback" not in output
    assert output.count("Error:") == 1
    return output, int(re.search(r"Step (\d+) \(epoch", output)[1])


def replay_words(output):
    return shlex.split(re.search(r"To replay that step: onward (.*)", output)[1])
