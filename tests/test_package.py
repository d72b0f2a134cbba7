"""Installed copies, run from an empty folder. They borrow this environment's dependencies."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.runs import summary

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def call(*words, **options):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the source archive
    return next(folder.glob("*.whl"))


def git_url(folder):
    for part in ("src", "conf"):
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))
    for part in ("pyproject.toml", "README.md", "LICENSE", "constraints.txt"):
        shutil.copy(ROOT / part, folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (["init"], ["add", "."], ["commit", "--message=All"]):
        call("git", *author, *words, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_trains_with_its_own_configs(tmp_path, package):
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        site,
        package(tmp_path / "made"),
    )
    options = {"cwd": empty, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "from onward.config.request import CONF; print(CONF)"
    assert call(sys.executable, "-c", where, **options).strip() == str(site / "onward/conf")
    assert (site / "onward/py.typed").exists()
    call(
        site / "bin/onward",
        "train",
        "trainer.max_steps=3",
        "trainer.limit_val_batches=1",
        **options,
    )
    (run,) = (empty / "runs").iterdir()
    assert summary(run)["status"] == "finished" and (run / "report.html").exists()
    call(site / "bin/onward", "new", "project", **options)
    (vendored,) = (empty / "project/vendor").glob("*.whl")
    packed = {name for name in zipfile.ZipFile(vendored).namelist() if "dist-info" not in name}
    files = (file for file in (site / "onward").rglob("*") if file.suffix != ".pyc")
    assert packed == {str(file.relative_to(site)) for file in files if file.is_file()}
