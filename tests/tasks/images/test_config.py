import pytest
import yaml

from onward.config.stored import with_defaults
from onward.engine.errors import UserError
from onward.tasks.images.config import ImageConfig
from tests.config.typed import AWKWARD_PATHS, assert_refused, composed


@pytest.mark.parametrize("path", AWKWARD_PATHS)
def test_a_path_is_taken_as_the_shell_gave_it(path):
    assert composed(f"data.root={path}")["data.root"] == path


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("data.batchsize=3", "Did you mean data.batch_size?"),
        ("data.batch_size=0", "a whole number from 1 up"),
        ("data.batch_size=1000000000", "from 1 up to 65536"),
        ("model=resnet19", "Did you mean resnet18?"),
        ("data.root=", "no value"),
        ("data.root=photoes", "photos"),
    ],
)
def test_wrong_input_gets_one_message_and_leaves_no_run(onward, tmp_path, word, said):
    (tmp_path / "photos").mkdir()
    assert_refused(onward, [word], said)


@pytest.mark.parametrize(
    ("key", "most"),
    [
        *[("data.batch_size", 65_536), ("data.folds", 1000), ("data.image_size", 4096)],
        *[("model.taps", 1024), ("finetune.blocks", 1024)],
        *[("finetune.lora_rank", 1024), ("finetune.views", 1024), ("data.grow_epochs", 100_000)],
        *[("finetune.probe_epochs", 100_000), ("finetune.unfreeze_every", 100_000)],
    ],
)
def test_a_whole_number_has_a_stated_limit(key, most):
    tree = with_defaults(composed(f"{key}={most}").values)
    assert ImageConfig.parse(tree).to_tree()[key] == most
    tree[key] += 1
    with pytest.raises(UserError, match=rf"(?s){key}={most + 1} is not possible.*up to {most}\b"):
        ImageConfig.parse(tree)


def test_cfg_prints_the_chosen_model_and_makes_nothing(onward, tmp_path):
    printed = yaml.safe_load(onward("train", "--cfg", "job", "model=resnet18").output)
    assert printed["model"]["name"] == "timm/resnet18.a1_in1k"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("experiment=tabular", "finetune=lora"), "Nothing reads finetune:"),
        (("experiment=tabular", "finetune.blocks=2"), "Nothing reads finetune.blocks:"),
        (("finetune.lora_rank=4",), "Add finetune=lora"),
        (("model=null", "+model._target_=tests.config.own.OwnLoaders"), "Add data=null"),
    ],
)
def test_settings_that_would_not_mean_what_they_say_are_refused(onward, words, said):
    assert_refused(onward, words, said)
