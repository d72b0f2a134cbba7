import pytest

from tests.engine.diagnose import test_presets
from tests.engine.diagnose.verdicts import replay_words, stopped


class TestPresets(test_presets.TestPresets):
    @pytest.fixture
    def words(self, images):
        return [f"data.root={images}", "model=small_cnn"]


def test_a_step_on_images_is_replayed(onward, images):
    words = [f"data.root={images}", "model=small_cnn", "threads=1", "logger=csv"]
    output, step = stopped(onward, *words, "optimizer=sgd", "optimizer.lr=1e30")
    assert str(images / "train" / "cat") in output
    assert f"Step {step} is not finite" in onward(*replay_words(output), status=2).output


def test_a_workers_refusal_arrives_as_itself(onward, images):
    transform = "data.transform={_target_: torchvision.transforms.v2.ConvertImageDtype}"
    words = [f"data.root={images}", "model=small_cnn", "data.num_workers=1", "threads=1"]
    output = onward("train", *words, "logger=csv", transform, status=2).output
    assert "Error: data.transform returned torch.float32" in output
    assert "Traceback" not in output
