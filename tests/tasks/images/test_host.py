"""Importing Onward and loading a model leave the host program as it was."""

import subprocess
import sys

import pytest

# The libraries' own imports are not ours to answer for, so they come before the first look.
SCRIPT = """
import gc, logging, os, random, signal, sys, warnings
import numpy, PIL.Image, rich.console, torch, torchvision, transformers

def state():
    return {
        "pixel limit": PIL.Image.MAX_IMAGE_PIXELS,
        "collector": (gc.get_threshold(), gc.isenabled()),
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "transformers": transformers.logging.get_verbosity(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "path": list(sys.path),
        "threads": torch.get_num_threads(),
        "generators": (random.getstate(), torch.get_rng_state().tolist()),
    }

logging.disable(logging.DEBUG)
before = state()
import onward, onward.cli
for model in sys.argv[2:]:
    assert onward.load(model).predict(sys.argv[1])[0].label
print([name for name, value in state().items() if value != before[name]])
"""


@pytest.mark.slow
def test_loading_changes_nothing(onward, images, tmp_path):
    words = (f"data.root={images}", "model=small_cnn", "trainer.max_epochs=1", "logger=csv")
    onward("train", *words, "threads=1", "run_dir=run")
    for format in ("safetensors", "torchscript"):
        onward("export", "run_dir=run", f"format={format}", f"output={format}")
    models = ("run", "safetensors", "torchscript")
    command = [sys.executable, "-c", SCRIPT, images / "val/cat/000.png", *models]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[]\n"
