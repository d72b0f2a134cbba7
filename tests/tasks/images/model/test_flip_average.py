import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import onward as package
from tests.runs import summary
from tests.tasks.images.model.hugging_face import save_model


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["probe", "partial"])
def test_an_image_and_its_mirror_image_get_the_answer_that_was_scored(onward, images, strategy):
    save_model(onward.cwd / "tiny")
    words = f"data.root={images}", "model.name=tiny", "data.image_size=16", "threads=1"
    recipe = "model.flip_average=true", f"finetune={strategy}", "trainer.max_epochs=1"
    onward("train", *words, *recipe, "logger=csv", "data.num_workers=0", "run_dir=run")
    onward("export", "ckpt_path=run", "format=safetensors", "output=export")
    model, files = package.load(onward.cwd / "export"), sorted((images / "val").rglob("*.png"))
    model.objective.decision = None  # val/loss is that before calibration
    answers = model.predict(files, top_k=3)
    chances = [dict(a.top)[file.parent.name] for a, file in zip(answers, files, strict=True)]
    loss = -torch.tensor(chances).log().mean().item()
    assert summary(onward.cwd / "run")["metrics"]["val/loss"] == pytest.approx(loss, abs=1e-5)
    image = Image.open(files[0])
    np.testing.assert_allclose(*model.embed([image, ImageOps.mirror(image)]), atol=1e-4)
    assert model.explain(image).shape == (16, 16)
