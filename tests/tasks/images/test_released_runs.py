"""Picture runs and exports that the release made, in the hands of today's code.

The words of a case are typed to the release, so they never follow a rename in today's code.
"""

import json

import pytest

from tests.release import (
    TODAY,
    Case,
    begin,
    each,
    finish,
    python,
    release_fixture,  # noqa: F401
)

slow = pytest.mark.slow
SMALL = "data.batch_size=12 data.image_size=16 data.num_workers=0 trainer.max_epochs=3 logger=csv"
DIGITS = Case("model=auto trainer.max_epochs=3 trainer.limit_train_batches=4")
FROM_SCRATCH = {
    "augmented_and_mixed": Case(
        "model=small_cnn data.augment=strong model.mixup=0.4 model.cutmix=1 model.dropout=0.1 "
        "model.label_smoothing=0.1 data.num_workers=2 callbacks=ema"
    ),
    "on_the_device_in_fp16": Case(
        "model.name=lean_cnn data.augment=standard data.augment_on=device data.balanced=true "
        "model.class_weights=balanced trainer.precision=16-mixed amp.force=true amp.init_scale=64 "
        "amp.growth_interval=3"
    ),
    "ddp": Case(
        "model=small_cnn data.augment=overhead trainer=ddp trainer.accelerator=cpu "
        "trainer.devices=2 optimizer=sgd"
    ),
    "growing_pictures": Case(
        "model.name=torchvision/shufflenet_v2_x0_5 model.pretrained=false data.image_size=48 "
        "data.grow_epochs=2 data.folds=8 data.fold=1"
    ),
    "no_checkpoint_yet": Case("model=small_cnn seed=3", has_checkpoint=False),
}
CACHED = {
    "probe": Case("finetune=probe model.taps=1"),
    "views": Case("finetune=partial finetune.views=3 data.augment=standard"),
    "the_releases_own_cache": Case(
        "finetune=partial finetune.views=2 data.augment=standard", shares_cache=True
    ),
    "before_an_unfreeze": Case("finetune=gradual finetune.probe_epochs=2 trainer.max_epochs=5"),
    "after_an_unfreeze": Case("finetune=probe_then_full"),
    "fitted_head_and_no_checkpoint_yet": Case("finetune=partial", has_checkpoint=False),
    "random_head_and_no_checkpoint_yet": Case(
        "finetune=partial finetune.fit_head=false", has_checkpoint=False
    ),
}
LORA = {
    "midway": Case("finetune=lora"),
    "no_checkpoint_yet": Case("finetune=lora finetune.fit_head=false", has_checkpoint=False),
}
REFUSED = Case("finetune=partial finetune.cache_gb=1e-9 data.augment=standard", warns_of="cache")
FORMATS = ("safetensors", "state_dict", "torchscript", "pt2", "onnx")
ANSWER = """
import json, pathlib, sys
import onward

root, pictures, *models = sys.argv[1:]
assert pathlib.Path(onward.__file__).is_relative_to(root), onward.__file__
files = sorted(pathlib.Path(pictures).rglob("*.png"))
answers = {model: onward.load(model, "cpu").predict(files, top_k=3) for model in models}
print(json.dumps({m: [[p.label, p.confidence, p.top] for p in a] for m, a in answers.items()}))
"""


def small(pictures):
    """With no validation folder, so that the split is drawn too."""
    return f"data.root={pictures / 'train'}", *SMALL.split()


@pytest.fixture(scope="module")
def weights(release, tmp_path_factory):
    """A run on other classes, which stands in for pretrained weights."""
    folder = tmp_path_factory.mktemp("weights")
    release("train", "trainer.max_epochs=1", "threads=1", "logger=csv", "run_dir=run", cwd=folder)
    return f"model.weights={folder / 'run'}"


def test_every_released_target_has_a_case(release):
    ours = {name for name in release.targets() if name.startswith("onward.tasks.images.")}
    assert ours and ours - release.targets([DIGITS]) == set()


@slow
def test_a_run_on_the_digits(release, onward, tmp_path):
    begin(release, tmp_path, DIGITS)
    finish(onward, DIGITS)


@slow
@each(FROM_SCRATCH)
def test_a_run_from_scratch(release, onward, tmp_path, pictures, case):
    begin(release, tmp_path, case, *small(pictures))
    finish(onward, case)


@slow
@each(LORA)
def test_a_lora_run(release, onward, tmp_path, pictures, weights, case):
    begin(release, tmp_path, case, *small(pictures), weights)
    finish(onward, case)


@slow
@each(CACHED)
def test_a_run_on_cached_features(release, onward, tmp_path, pictures, weights, case):
    begin(release, tmp_path, case, *small(pictures), weights)
    assert (tmp_path / "release-cache" / "features").exists()
    finish(onward, case)


@slow
def test_a_run_whose_cache_was_refused(release, onward, tmp_path, pictures, weights):
    """Its settings ask for the cache, yet it has trained on freshly augmented pictures."""
    begin(release, tmp_path, REFUSED, *small(pictures), weights)
    assert "\n  cache: true\n" in (tmp_path / "killed" / "config.yaml").read_text()
    assert not (tmp_path / "release-cache" / "features").exists()
    finish(onward, REFUSED)


@pytest.fixture(scope="module")
def exports(release, module_onward, pictures, weights):
    """A folder with a released run, and each side's export of it in each format."""
    folder = module_onward.cwd
    settings = ("finetune=lora", "callbacks=ema", "model.taps=1", "threads=1", "run_dir=run")
    release("train", *small(pictures), weights, *settings, cwd=folder)
    for kind in FORMATS:
        release("export", "ckpt_path=run", f"format={kind}", f"output=released/{kind}", cwd=folder)
        module_onward("export", "ckpt_path=run", f"format={kind}", f"output=todays/{kind}")
    return folder


@pytest.fixture(scope="module")
def answers(release, exports, pictures):
    """What each side's `onward.load` answers, with every digit. `predict` prints only four."""
    released = ["run", *(f"released/{kind}" for kind in FORMATS)]
    todays = [*released, *(f"todays/{kind}" for kind in FORMATS)]
    return [
        json.loads(python(root, "-c", ANSWER, root, pictures / "val", *models, cwd=exports))
        for root, models in ((release.root, released), (TODAY, todays))
    ]


def near(value, rounding):
    return pytest.approx(value, rel=0, abs=rounding)


@slow
def test_a_released_run_answers_as_it_did(answers):
    then, now = answers
    assert len(then["run"]) == 15 and now["run"] == then["run"]


@slow
@pytest.mark.parametrize("kind", FORMATS)
def test_an_export_answers_as_the_releases_did(answers, kind):
    then, now = answers
    rounding = 3e-7 if kind == "onnx" else 0  # without torch, the softmax is NumPy's, in float64
    expected = [
        [label, near(confidence, rounding), [[name, near(p, rounding)] for name, p in top]]
        for label, confidence, top in then[f"released/{kind}"]
    ]
    assert now[f"released/{kind}"] == expected
    assert now[f"todays/{kind}"] == expected


@slow
@pytest.mark.parametrize("kind", FORMATS)
def test_predict_writes_the_releases_table(release, onward, tmp_path, exports, pictures, kind):
    words = ("predict", f"ckpt_path={exports}/released/{kind}", f"input={pictures}/val", "top_k=3")
    release(*words, "output=then.csv", cwd=tmp_path)
    onward(*words, "output=now.csv")
    assert (tmp_path / "now.csv").read_bytes() == (tmp_path / "then.csv").read_bytes()
