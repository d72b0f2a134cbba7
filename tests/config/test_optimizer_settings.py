from tests.engine.hardware.tasks import NOISY
from tests.runs import load


def test_sgd_works_without_momentum(onward, tmp_path):
    onward(*NOISY, "optimizer=sgd", "optimizer.momentum=0", "trainer.max_steps=1", "run_dir=run")
    assert load(tmp_path / "run")["optimizer_states"][0]["param_groups"][0]["momentum"] == 0


def test_settings_that_the_optimizer_refuses_get_one_message(onward):
    output = onward(*NOISY, "optimizer.betas=0.9", status=2).output
    assert "betas=0.9" in output and "Traceback" not in output
