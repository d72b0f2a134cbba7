"""The release as a second program, and comparing its runs with those that today's code finished.

Both sides are driven by their command lines alone, and the comparison shares no code with either.
"""

import io
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
import torch

COMMIT = "707f3c5"
TODAY = Path(__file__).resolve().parents[1]
SELF_KILL = "+callbacks.kill={{_target_:onward.engine.resume.self_kill.SelfKill,steps:{}}}"
RESUME = ("train", "run_dir=killed", "ckpt_path=last")
ABSENT = object()
HAS_PICTURES = (TODAY / "src/onward/tasks/images").is_dir()
# The release stored the picture task's `finetune` with the runs of every task.
NO_FINETUNE = "Warning: The saved setting finetune is not known, and is ignored."


@dataclass(frozen=True)
class Case:
    """A run of 4 steps an epoch, so that a kill at step 7 falls in the middle of one."""

    words: str
    has_checkpoint: bool = True
    shares_cache: bool = False
    warns_of: str | None = None
    """A word of the one warning that the release gives too."""


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


class Release:
    """`release(*words, cwd=folder)` runs the release's command to its end. Returns the output."""

    def __init__(self, root):
        self.root = root

    @cached_property
    def server(self):
        command = [sys.executable, "-m", "tests.release_server"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.root, env=importing(self.root), **pipes)

    def __call__(self, *words, cwd, env=None, status=0):
        log = self.root / "output.txt"
        log.write_text("")
        env = importing(self.root) | {"ONWARD_CACHE": str(cwd / "release-cache")} | (env or {})
        command = [[str(word) for word in words], str(log), str(cwd), env]
        print(json.dumps(command), file=self.server.stdin, flush=True)
        found, output = self.server.stdout.readline().strip(), log.read_text(errors="replace")
        assert found == str(int(status)), f"the release ended with {found!r}:\n{output}"
        return output

    def close(self):
        if "server" in vars(self):
            with self.server:
                self.server.kill()  # its commands leave with it

    def targets(self, cases=None):
        """Each `_target_` in conf/, or only those in the files that `cases` choose by name."""
        return {
            target
            for file in (self.root / "conf").rglob("*.yaml")
            for target in re.findall(r"_target_: *([\w.]+)", file.read_text())
            if cases is None or any(_chooses(case.words, file) for case in cases)
        }


def _chooses(words, file):
    return re.search(rf"(?<!\S){file.parent.name}=(\S*[\[,])?{file.stem}\b", words)


@pytest.fixture(scope="module", name="release")
def release_fixture(tmp_path_factory):
    root = tmp_path_factory.mktemp("release").resolve()
    command = ["git", "archive", COMMIT, "src", "conf", "tests/conf"]
    try:
        archive = subprocess.run(command, cwd=TODAY, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        is_required = os.environ.get("ONWARD_REQUIRE_RELEASE") == "1"
        said = getattr(error, "stderr", b"git is not installed").decode().strip()
        reason = f"needs a full git clone that has the release, commit {COMMIT} ({said})"
        (pytest.fail if is_required else pytest.skip)(reason)
    subprocess.run(["tar", "-x"], input=archive, cwd=root, check=True)
    release = Release(root)
    yield release
    release.close()


def importing(root):
    """The environment in which Python finds Onward under `root`, and these tests' own tasks."""
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(root / "src"), str(TODAY)])}


def python(root, *words, cwd):
    """Run a fresh interpreter on the code under `root`. Returns what it printed."""
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=cwd, env=importing(root), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def begin(release, folder, case, *words):
    """Have the release make two runs in `folder`: `unbroken` and `killed`."""
    train = ["train", *words, *case.words.split(), "threads=1", "trainer.log_every_n_steps=1"]
    train.append(f"checkpoint.every_n_steps={1 if case.has_checkpoint else 'null'}")
    release(*train, SELF_KILL.format([]), "run_dir=unbroken", cwd=folder)
    kill = SELF_KILL.format([7 if case.has_checkpoint else 2])
    release(*train, kill, "run_dir=killed", cwd=folder, status=-signal.SIGKILL)
    assert any(folder.glob("killed/checkpoints/step-*")) == case.has_checkpoint


def finish(onward, case, *words):
    """Have today's code finish the run `killed`, and require the bits of `unbroken`."""
    killed = onward.cwd / "killed"
    cache = onward.cwd / ("release-cache" if case.shares_cache else "todays-cache")
    run_id = re.search(r"^id: .*$", (killed / "config.yaml").read_text(), re.MULTILINE)[0]
    output = onward(*RESUME, *words, env={"ONWARD_CACHE": str(cache)}).output
    assert run_id in (killed / "config.yaml").read_text(), f"it began a new run:\n{output}"
    assert was_resumed(killed) == case.has_checkpoint, f"resumed or not, wrongly:\n{output}"
    assert_no_complaint(output, case.warns_of)
    found = differences(onward.cwd / "unbroken", killed)
    assert not found, f"{len(found)} differences: {found[:30]}\n{output}"


def was_resumed(run):
    """Whether it went on from a checkpoint, with steps both behind it and ahead of it."""
    facts = _summary(run)
    steps = [event["step"] for event in facts.get("events", []) if event["kind"] == "resume"]
    return any(0 < step < facts["global_step"] for step in steps)


def assert_no_complaint(output, warns_of=None):
    for line in output.splitlines():
        is_expected = (warns_of and warns_of in line) or (line == NO_FINETUNE and not HAS_PICTURES)
        assert is_expected or not line.startswith("Warning"), f"{line}\n\n{output}"
        assert "Changed:" not in line and "no longer the same" not in line, f"{line}\n\n{output}"


def differences(released, other):
    """The name of each piece in which two finished runs are not the same bit for bit."""
    return list(_differences(_results(released), _results(other), ""))


def _summary(run):
    return json.loads((run / "summary.json").read_text())


def _results(run):
    facts = _summary(run)
    assert facts["status"] == "finished", f"{run} is {facts['status']}"
    return {
        "metrics.csv": (run / "metrics.csv").read_bytes(),
        "summary": {key: facts[key] for key in ("global_step", "best_step", "metrics")},
        "last": _checkpoint(run / "checkpoints" / "last.ckpt"),
        "best": _checkpoint(run / "checkpoints" / "best.ckpt"),
    }


def _checkpoint(path):
    if path.is_dir():
        index = torch.load(path / "index.pt", weights_only=True)
        contents = index["contents"] | {"shards": {}}
        for name, pieces in index["layout"].items():
            contents["shards"][name] = [_shard(path / file, *span) for _, file, *span in pieces]
    else:
        contents = torch.load(path, weights_only=True)
    del contents["onward"]["settings"]  # they name the run, and gain keys from release to release
    contents["onward"]["task"].pop("history", None)  # which the release did not keep
    return contents


def _shard(file, start, length):
    return torch.load(io.BytesIO(file.read_bytes()[start : start + length]), weights_only=True)


def _differences(left, right, where):
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        left, right = dict(enumerate(left)), dict(enumerate(right))
    if isinstance(left, dict) and isinstance(right, dict):
        for key in {**left, **right}:
            inner = f"{where}.{key}" if where else key
            yield from _differences(left.get(key, ABSENT), right.get(key, ABSENT), inner)
    elif _bits(left) != _bits(right):
        yield where


def _bits(value):
    """Unlike ==, this tells 0.0 from -0.0, and finds NaN equal to itself."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    flat = value.detach().reshape(-1).contiguous()
    return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes()
