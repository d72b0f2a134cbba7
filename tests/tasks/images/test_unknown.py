"""`reject=` and `.embed()`."""

import csv
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import onward as package
from onward.engine.errors import UserError
from onward.inference.formats import FORMATS
from onward.tasks.images.model.reference_keeper import references_of
from onward.tasks.images.standalone import ROUNDING, References
from tests.runs import load
from tests.tasks.images.image_folders import write_images

STRIPES = np.zeros((16, 16, 3), np.uint8)
STRIPES[::2] = 255


def test_the_threshold_rejects_the_share_asked_for_and_a_class_that_was_never_seen():
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    centres, groups = noise(4, 32), torch.arange(3000) % 3
    train, val, fresh = (centres[groups] + 0.7 * noise(3000, 32) for _ in range(3))
    kept = References(**references_of(train[:300], groups[:300], val))
    for share in (0.01, 0.05, 0.2):
        rejected = (kept.novelty(fresh.numpy()) > kept.threshold(share)).mean()
        assert rejected == pytest.approx(share, rel=0.2, abs=0.005)
    unseen = centres[3] + 0.7 * noise(200, 32)
    assert (kept.novelty(unseen.numpy()) > kept.threshold(0.05)).sum() > 190


def test_a_share_that_validation_cannot_support_names_the_least_that_it_can():
    kept = References(**references_of(torch.eye(4), torch.arange(4), torch.rand(14, 4)))
    with pytest.raises(ValueError, match=r"on 14 validation images(?s:.*)reject=0\.0667"):
        kept.threshold(0.05)
    assert kept.threshold(0.0667) == kept.familiar[-1] + ROUNDING


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_an_export_embeds_rejects_and_explains_as_its_checkpoint_does(
    onward, trained, images, kind
):
    onward("export", f"ckpt_path={trained}", f"format={kind}", "output=out")
    files = [*sorted(images.glob("val/*/*.png")), STRIPES]
    model, exported = package.load(trained), package.load(onward.cwd / "out")
    features, head = model.embed(files), model.forward.head
    np.testing.assert_allclose(exported.embed(files, batch_size=5), features, atol=1e-4)
    logits = head(torch.from_numpy(features))
    chances = (logits / model.objective.temperature).softmax(1).amax(1).tolist()
    assert [answer.confidence for answer in model.predict(files)] == pytest.approx(chances)
    assert exported.references.familiar == model.references.familiar
    for one in (model, exported):
        known = [answer.known for answer in one.predict(files, reject=0.2)]
        assert not known[-1]
        assert 12 <= sum(known) <= 13  # one of these images is the threshold
        assert one.predict(STRIPES)[0].known is None
        assert one.explain(files[0]).shape == (16, 16)
    assert model.embed([]).shape == (0, features.shape[1])


def test_predict_adds_the_column_and_the_heat_maps(onward, trained, tmp_path):
    folder = write_images(tmp_path / "in", ["cat"], per_class=2)
    Image.fromarray(STRIPES).resize((40, 16)).save(folder / "stripes.png")
    (folder / "broken.png").write_text("no image")
    words = ("predict", f"ckpt_path={trained}", "input=in", "reject=0.1")
    onward(*words, "explain=a, b", "output=out.csv")
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows[0] == ["path", "label", "confidence", "known", "error"]
    assert {row[0]: row[3] for row in rows}.items() >= {
        "in/stripes.png": "false",
        "in/broken.png": "",
    }.items()
    with Image.open(tmp_path / "a, b" / "stripes.png.png") as overlay:
        assert overlay.size == (40, 16)
    assert "inside the input" in onward(*words, "explain=in/heat", status=2).output


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [("callbacks=ema",), ("trainer.devices=2",), ("trainer.devices=2", "trainer.strategy=fsdp")],
)
def test_the_references_are_those_of_the_stored_weights(onward, images, words):
    usual = (
        f"data.root={images}",
        "model=small_cnn",
        "data.batch_size=4",
        "trainer.max_epochs=2",
    )
    onward("train", "run_dir=run", "threads=1", "logger=csv", "model.references=30", *usual, *words)
    model = package.load(onward.cwd / "run" / "checkpoints" / "last.ckpt")
    kept, features = model.references, model.embed(sorted(images.glob("val/*/*.png")))
    assert kept.counts == [10, 10, 10]
    assert sorted(kept.novelty(features).tolist()) == pytest.approx(kept.familiar, abs=0.02)
    train = torch.from_numpy(model.embed(sorted(images.glob("train/*/*.png"))))
    likeness = torch.cosine_similarity(
        torch.from_numpy(kept.directions).float()[:, None], train, dim=-1
    )
    assert likeness.amax(1).min() > 0.9999


def test_a_model_without_references_says_how_to_get_them(onward, images):
    words = (
        f"data.root={images}",
        "model=small_cnn",
        "trainer.max_epochs=1",
        "model.references=0",
    )
    onward("train", "run_dir=run", "threads=1", "logger=csv", *words)
    assert "references" not in load(onward.cwd / "run")["onward"]["learnt"]
    with pytest.raises(UserError, match=r"model\.references=2048"):
        package.load(onward.cwd / "run").predict(STRIPES, reject=0.1)
