import pytest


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
