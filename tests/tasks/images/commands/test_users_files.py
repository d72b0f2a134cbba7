"""A run from a label table, with awkward class names, and what may be written where."""

import os
import re
import subprocess
import sys

import pytest

from tests.tasks.images.image_folders import write_images

CLASS = "\x1b[31mred"


@pytest.fixture(scope="module")
def project(module_onward):
    root = write_images(module_onward.cwd / "photos", ["a", "b"])
    rows = [f"{p.relative_to(root)},{CLASS}{p.parent.name}\n" for p in sorted(root.glob("*/*"))]
    (module_onward.cwd / "labels.csv").write_text("".join(["path,label\n", *rows]))
    words = ("data.root=photos", "data.labels=labels.csv", "model=small_cnn", "logger=csv")
    assert "\x1b" not in module_onward("train", *words, "trainer.max_epochs=1").output
    return module_onward.cwd


@pytest.mark.parametrize("name", ["labels.csv", "photos/a/000.png"])
def test_predict_does_not_write_over_what_the_run_read(onward, project, name):
    before = (project / name).read_bytes()
    words = ("predict", "input=photos/b", f"output={name}")
    assert "is an input" in onward(*words, cwd=project, status=2).output
    assert (project / name).read_bytes() == before


@pytest.mark.parametrize("words", ["eval", "inspect", "predict input=photos"])
def test_an_escape_in_a_class_name_is_shown_and_not_obeyed(onward, project, words):
    output = onward(*words.split(), cwd=project).output
    assert "\x1b" not in output
    assert "\\x1b[31mred" in output


@pytest.mark.slow
def test_predict_into_a_closed_pipe_from_a_notebook_ends_quietly(project):
    reader, writer = os.pipe()
    os.close(reader)
    env = os.environ | {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    command = [sys.executable, "-m", "onward", "predict", "input=photos"]
    done = subprocess.run(
        command, cwd=project, env=env, stdout=writer, stderr=subprocess.PIPE, check=False
    )
    os.close(writer)
    assert done.returncode == 141 and re.fullmatch(rb"Model: .*\n", done.stderr)
