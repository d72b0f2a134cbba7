import subprocess
import sys

from onward.commands.usage import VERBS


def test_every_help_has_examples_and_imports_nothing_heavy():
    script = f"""
import sys
from onward.cli import main
assert main(["--help"]) == 0 and all(main([verb, "--help"]) == 0 for verb in {list(VERBS)})
assert not {{"torch", "hydra", "numpy"}} & set(sys.modules)
"""
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert output.stdout.count("examples:") == len(VERBS) + 1
