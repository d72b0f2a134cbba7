"""A model whose `use_kernels` is true downloads code as soon as it computes on a GPU."""

import os

import pytest
import transformers
from torch import nn

from onward import load
from onward.tasks.images.model.backbones import library
from tests.tasks.images.model.hugging_face import save_model


class OwnBackbone(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.inner = transformers.AutoModel.from_pretrained(folder)
        assert not self.inner.use_kernels

    def forward(self, images):
        return self.inner(images).pooler_output


def test_onwards_backbones_never_use_them(tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    save_model(tmp_path)
    source, name = library("transformers"), str(tmp_path)
    assert not source.build(name, source.look_up(name).config, 32, pretrained=True).use_kernels


@pytest.mark.slow
def test_a_users_module_does_not_on_any_rank_or_when_loaded(onward, tmp_path, images, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    save_model(tmp_path / "tiny")
    target = "tests.tasks.images.model.test_hub_kernels.OwnBackbone"
    words = (f"data.root={images}", "data.image_size=32", "trainer.max_steps=1", "logger=csv")
    backbone = f"model.backbone={{_target_:{target},folder:{tmp_path / 'tiny'}}}"
    onward("train", *words, backbone, "threads=1", "trainer.devices=2", "run_dir=run")
    assert load(tmp_path / "run", "cpu", trust=[target]).predict(images / "val/cat/000.png")
    assert "USE_HUB_KERNELS" not in os.environ
