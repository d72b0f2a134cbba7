import pytest
import yaml

from tests.config.typed import AWKWARD_PATHS, assert_refused, composed


@pytest.mark.parametrize("path", AWKWARD_PATHS)
def test_a_path_is_taken_as_the_shell_gave_it(path):
    assert composed(f"data.root={path}")["data.root"] == path


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("data.batchsize=3", "Did you mean data.batch_size?"),
        ("data.batch_size=0", "a whole number from 1 up"),
        ("trainer.devices=5", "data.batch_size=45 or data.batch_size=50"),
        ("model=resnet19", "Did you mean resnet18?"),
        ("data.root=", "no value"),
        ("data.root=photoes", "photos"),
    ],
)
def test_wrong_input_gets_one_message_and_leaves_no_run(onward, tmp_path, word, said):
    (tmp_path / "photos").mkdir()
    assert_refused(onward, [word], said)


def test_cfg_prints_the_chosen_model_and_makes_nothing(onward, tmp_path):
    printed = yaml.safe_load(onward("train", "--cfg", "job", "model=resnet18").output)
    assert printed["model"]["name"] == "timm/resnet18.a1_in1k"
    assert not list(tmp_path.iterdir())
