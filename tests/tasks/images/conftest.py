import pytest

from onward.launch import child
from tests.tasks.images.picture_folders import write_pictures

child.PRELOADED += ["onward.tasks.images.task", "timm"]


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    write_pictures(root / "train", per_class=16)
    write_pictures(root / "val", per_class=5)
    return root


@pytest.fixture(scope="module")
def trained(module_onward, pictures):
    """A finished run of the small network, which tells the test pictures apart."""
    words = (
        f"data.root={pictures}",
        "model=small_cnn",
        "data.batch_size=8",
        "trainer.max_epochs=4",
    )
    module_onward("train", "run_dir=run", "threads=1", "logger=csv", *words)
    return module_onward.cwd / "run"
