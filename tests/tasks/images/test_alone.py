"""A clone in which the picture task is the only one."""

import pytest

from tests.runs import summary
from tests.tasks.images.clones import WITHOUT_EXAMPLE, Clone


@pytest.mark.slow
def test_a_clone_works_without_the_example(tmp_path, tmp_path_factory, pictures):
    clone = Clone(tmp_path_factory.mktemp("clone"), WITHOUT_EXAMPLE)
    assert not (clone.root / "src/onward/tasks/tabular").exists()
    words = f"data.root={pictures} model=small_cnn threads=1 logger=csv trainer.max_epochs=1"
    (result,) = clone.onward(f"train {words} run_dir=run", cwd=tmp_path)
    assert result.status == 0, result.output
    assert summary(tmp_path / "run")["status"] == "finished"
