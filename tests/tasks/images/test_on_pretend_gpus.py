"""Every verb on pretend GPUs. The default backbones are tiny folders under their hub names."""

import csv
import json
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from lightning import Callback

from onward.tasks.images.defaults import BACKBONE, STRONGER_BACKBONE
from onward.tasks.images.standalone import References
from tests.pretend_gpu.machine import Card, Machine
from tests.runs import assert_same_runs, load, sabotage, summary
from tests.tasks.images.commands.test_own_module import CODE
from tests.tasks.images.commands.test_serve import Server
from tests.tasks.images.image_folders import write_images
from tests.tasks.images.model.hugging_face import DINOV2, save_model

pytestmark = pytest.mark.slow
QUIET = ("threads=1", "logger=csv")
PHOTOS = (*QUIET, "data.root=../photos")
CNN = ("model=small_cnn", "data.image_size=18", "data.batch_size=8", "data.num_workers=0")
"""Its first grid has 18 cells a side, which a heat map's 16 do not divide."""
SABOTEUR = "+callbacks.saboteur._target_=tests.noisy_task.Saboteur"
WATCH = "+callbacks.watch._target_=tests.tasks.images.test_on_pretend_gpus.BatchSizes"


class BatchSizes(Callback):
    """Notes the size of each batch that a rank's network takes in validation."""

    def setup(self, trainer, pl_module, stage):
        def note(_, inputs):
            if trainer.validating:
                sizes = Path(trainer.default_root_dir, f"sizes-{trainer.global_rank}")
                with sizes.open("a") as file:
                    print(len(inputs[0]), file=file)

        if stage == "fit":
            pl_module.network.register_forward_pre_hook(note)


@pytest.fixture(scope="module")
def home(module_onward):
    """24 training images. A validation image is in the wrong class, so that there is a mistake."""
    root = module_onward.cwd / "photos"
    for split, count in {"train": 8, "val": 4, "test": 1}.items():
        write_images(root / split, per_class=count, size=40)
    (root / "val/cat/000.png").rename(root / "val/dog/cat.png")
    tables = {"multilabel": ["file,split,furry,tame"], "regression": ["file,split,weight"]}
    for path in sorted(root.glob("*/*/*.png")):
        start, kind = f"{path.relative_to(root)},{path.parts[-3]}", path.parent.name
        tables["multilabel"].append(f"{start},{int(kind != 'owl')},{int(kind != 'cat')}")
        tables["regression"].append(f"{start},{ord(kind[0])}")
    for problem, rows in tables.items():
        (module_onward.cwd / f"{problem}.csv").write_text("\n".join(rows))
    processor = transformers.ViTImageProcessor(size={"height": 224, "width": 224}, resample=3)
    for name, width in ((BACKBONE, 16), (STRONGER_BACKBONE, 24)):
        config = DINOV2 | {"patch_size": 14, "image_size": 224, "hidden_size": width}
        save_model(module_onward.cwd / "hub" / name, config, processor)
    return module_onward.cwd


class OnMachine:
    """The `onward` fixture, for one machine and in a folder of its own."""

    def __init__(self, onward, machine, cwd):
        self.machine, self.cwd = machine, cwd
        self.start = partial(onward.start, cwd=cwd, on=machine)
        self.ranks = 2 if machine == "cuda:2" else 1

    def __call__(self, *words, env=None, status=0):
        return self.start(*words, env=env).finish(status)


@pytest.fixture(scope="module", params=["cuda", "cuda:2", "mps"])
def onward(request, module_onward, home):
    shutil.copytree(home / "hub", cwd := home / request.param.replace(":", "-"))
    return OnMachine(module_onward, request.param, cwd)


@pytest.fixture(scope="module")
def probe(onward):
    """The default command."""
    assert "Warning" not in onward("train", *PHOTOS, "run_dir=probe").output
    return onward.cwd / "probe"


def settings(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def assert_has_heat_maps(report):
    assert 'alt="Heat map"' in report.read_text()


def predicted(onward, *words):
    onward("predict", *words, "output=answers.csv")
    with (onward.cwd / "answers.csv").open() as file:
        return [row["label"] for row in csv.DictReader(file)]


def test_the_default_is_a_probe_on_every_gpu(onward, probe):
    config, facts = settings(probe), summary(probe)
    assert config["trainer"]["accelerator"] == onward.machine.partition(":")[0]
    assert config["finetune"]["strategy"] == "probe" and config["finetune"]["cache"]
    assert facts["environment"]["processes"] == onward.ranks
    assert facts["metrics"]["val/acc"] == pytest.approx(11 / 12)
    assert_has_heat_maps(probe / "report.html")


def test_a_run_teaches_a_student(onward, probe, home):
    write_images(onward.cwd / "unlabeled", per_class=2, size=40)
    words = "teacher=probe", "data.unlabeled=unlabeled", "trainer.max_epochs=1", "run_dir=student"
    assert "labels 6 images" in onward("train", *PHOTOS, *CNN, *words).output
    assert summary(onward.cwd / "student")["global_step"] == 4


def test_a_run_is_scored_inspected_reported_and_reviewed(onward, probe):
    onward("eval", "run_dir=probe", "output=scores.json", "report=eval.html")
    assert json.loads((onward.cwd / "scores.json").read_text())["val/acc"] == pytest.approx(11 / 12)
    assert_has_heat_maps(onward.cwd / "eval.html")
    assert BACKBONE in onward("inspect", "run_dir=probe").output
    (probe / "report.html").unlink()
    onward("report", "run_dir=probe")
    assert_has_heat_maps(probe / "report.html")
    onward("review", "run_dir=probe")
    assert any("dog/cat.png" in table.read_text() for table in onward.cwd.glob("review/*.csv"))


def test_a_run_and_its_export_predict_and_serve(onward, probe, home):
    words = ("input=../photos/test", "reject=0.2")
    assert predicted(onward, "run_dir=probe", *words, "explain=maps") == ["cat", "dog", "owl"]
    assert len([path for path in (onward.cwd / "maps").rglob("*") if path.is_file()]) == 3
    kind = {"cuda": "pt2", "cuda:2": "onnx", "mps": "torchscript"}[onward.machine]
    onward("export", "run_dir=probe", f"format={kind}", "output=export")
    assert predicted(onward, "ckpt_path=export", *words) == ["cat", "dog", "owl"]
    server = Server(onward, probe)
    status, answer = server.ask((home / "photos/test/owl/000.png").read_bytes())
    assert status == 200 and '"label": "owl"' in json.dumps(answer)
    server.command.send(signal.SIGTERM)
    server.command.finish(None)


def test_a_fine_tune_resumes_exactly_after_a_kill(onward):
    words = (*PHOTOS, *CNN, SABOTEUR, "trainer.max_epochs=2", "checkpoint.every_n_steps=1")
    words += ("finetune=probe_then_full", "finetune.probe_epochs=1", "finetune.fit_head=true")
    words += ("finetune.freeze_batchnorm=false", "model.dropout=0.2", "data.augment=strong")
    words += ("callbacks=ema", "trainer.accumulate_grad_batches=2", "ckpt_path=last")
    onward("train", *words, "run_dir=whole")
    kill = sabotage("on_train_batch_start 4 settled_SIGKILL")
    onward("train", *words, "run_dir=cut", env=kill, status=-9)
    assert load(onward.cwd / "cut")["global_step"] < 6
    onward("train", *words, "run_dir=cut")
    assert_same_runs(onward.cwd / "whole", onward.cwd / "cut")
    assert_has_heat_maps(onward.cwd / "cut/report.html")


def test_the_default_backbone_is_fine_tuned_and_its_references_keep_to_the_batch(onward):
    """On two ranks they are sharded, and the second has one batch less to encode."""
    words = ("finetune=full", "data.image_size=28", "data.batch_size=8", "trainer.max_epochs=1")
    words += ("trainer.accumulate_grad_batches=2", "data.resident=false", "model.references=22")
    words += ("trainer.strategy=fsdp", "finetune.validate_first=false", WATCH)
    onward("train", *PHOTOS, *words, "run_dir=tuned")
    run, size = onward.cwd / "tuned", 4 // onward.ranks
    for rank in range(onward.ranks):
        sizes = list(map(int, (run / f"sizes-{rank}").read_text().split()))
        assert max(sizes) == size and len(sizes) == 6 + 3
    references = References(**load(run)["onward"]["learnt"]["references"])
    rows = torch.from_numpy(references.directions)
    classes = torch.arange(3).repeat_interleave(torch.tensor(references.counts))
    nearest = (rows @ rows.T).fill_diagonal_(-1).argmax(1)
    assert len(rows.unique(dim=0)) == 22 and classes[nearest].equal(classes)


@pytest.mark.parametrize("problem", ["multilabel", "regression"])
def test_other_problems_are_trained_reported_and_explained(onward, problem):
    words = (f"data.labels=../{problem}.csv", f"data.problem={problem}", "trainer.max_epochs=1")
    onward("train", *PHOTOS, *CNN, *words, f"run_dir={problem}")
    assert_has_heat_maps(onward.cwd / problem / "report.html")
    onward("predict", f"run_dir={problem}", "input=../photos/test/cat", f"explain={problem}-maps")
    assert any(path.is_file() for path in (onward.cwd / f"{problem}-maps").rglob("*"))


def test_a_budget_tries_the_backbones_and_times_a_fine_tune(onward):
    onward("train", *PHOTOS, "budget=2h", "trainer.max_epochs=2", "data.image_size=28", "run_dir=b")
    trials = summary(onward.cwd / "b")["search"]["trials"]
    assert {trial["settings"]["model.name"] for trial in trials} == {BACKBONE, STRONGER_BACKBONE}
    words = ("budget=20m", "data.grow_epochs=1", "trainer.max_epochs=2", "run_dir=growing")
    onward("train", *PHOTOS, *CNN, *words)
    assert summary(onward.cwd / "growing")["status"] == "finished"


def test_a_module_of_the_users_takes_the_images(onward):
    (onward.cwd / "conf/model").mkdir(parents=True)
    (onward.cwd / "conf/model/mine.yaml").write_text("_target_: mine.Mine")
    (onward.cwd / "mine.py").write_text(CODE)
    words = ("model=mine", "trainer.max_epochs=1", "data.num_workers=0", "run_dir=mine")
    onward("train", "--config-dir=conf", *PHOTOS, *words)
    assert_has_heat_maps(onward.cwd / "mine/report.html")
    words = ("run_dir=mine", "input=../photos/test")
    assert len(onward("predict", "--config-dir=conf", *words).rows) == 3


def test_the_doctor_finds_nothing_wrong(onward):
    output = onward("doctor", *PHOTOS, *CNN).output
    assert f"On {onward.machine.partition(':')[0]}" in output and "FAIL" not in output


def test_the_drill_passes(onward):
    words = ("drill.kills=1", "drill.steps=6", "model.references=0", "run_dir=drill")
    assert "identical" in onward("drill", *PHOTOS, *CNN, *words).output


def test_a_run_on_the_second_gpu_leaves_the_first_alone(module_onward, home):
    machine = Machine("cuda", (Card(is_taken=True), Card()))
    words = ("data.image_size=28", "trainer.devices=[1]", "budget=2h", "trainer.max_epochs=2")
    module_onward("train", *PHOTOS, *words, "run_dir=../second", cwd=home / "hub", on=machine)
    assert_has_heat_maps(home / "second/report.html")
