"""Which commit of a hub model a run takes. The hub is a cache folder that the tests fill."""

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch

from onward.engine.errors import UserError
from tests.tasks.images.model.hugging_face import new_task, save_model

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
REPOSITORIES = {"someone/tiny": "someone--tiny", "timm/test_resnet": "timm--test_resnet.r160_in1k"}


@pytest.fixture(params=REPOSITORIES)
def hub(request, tmp_path, monkeypatch):
    """The model's name, and its weights at each revision."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, weights = tmp_path / f"models--{REPOSITORIES[request.param]}", {}
    (repository / "refs").mkdir(parents=True)
    for seed, (revision, commit) in enumerate(COMMITS.items()):
        (repository / "refs" / revision).write_text(commit)
        (folder := repository / "snapshots" / commit).mkdir(parents=True)
        if request.param.startswith("timm/"):
            weights[revision] = timm.create_model("test_resnet").state_dict()
            safetensors.torch.save_file(weights[revision], folder / "model.safetensors")
        else:
            weights[revision] = save_model(folder, seed=seed).state_dict()
    return f"model.name={request.param}", weights


@pytest.mark.parametrize(("typed", "meant"), [("auto", "main"), ("v1", "v1"), ("b" * 40, "v1")])
def test_the_weights_are_those_of_the_revision_and_its_commit_is_kept(hub, images, typed, meant):
    name, weights = hub
    task = new_task(images, name, f"model.revision={typed}")
    loaded = task.builder.network.backbone.state_dict()
    torch.testing.assert_close(loaded, {key: weights[meant][key] for key in loaded}, rtol=0, atol=0)
    assert task.builder.network.architecture["revision"] == COMMITS[meant]
    assert task.config.model.revision == (COMMITS[meant] if typed == "auto" else typed)


def test_a_revision_that_cannot_be_had_is_not_replaced_by_another(hub, images):
    with pytest.raises(UserError, match=r"(?s)Could not load .*@v2.*model\.revision"):
        new_task(images, hub[0], "model.revision=v2")


def test_a_revision_of_a_model_that_is_not_from_the_hub_is_refused(images):
    with pytest.raises(UserError, match="v1 pins nothing"):
        new_task(images, "model=small_cnn", "model.revision=v1")
