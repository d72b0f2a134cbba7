import pytest

from tests.tasks.images.image_folders import write_images


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    write_images(root / "train", per_class=16)
    write_images(root / "val", per_class=5)
    return root


@pytest.fixture(scope="module")
def trained(module_onward, images):
    """A finished run of the small network, which tells the test images apart."""
    words = (
        f"data.root={images}",
        "model=small_cnn",
        "data.batch_size=8",
        "trainer.max_epochs=4",
    )
    module_onward("train", "run_dir=run", "threads=1", "logger=csv", *words)
    return module_onward.cwd / "run"
