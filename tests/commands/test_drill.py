from tests.runs import CONF

DRILL = ("drill", CONF, "experiment=noisy")


def test_a_sound_configuration_is_identical_and_leaves_no_run_to_continue(onward):
    assert "identical: after resumes" in onward(*DRILL).output
    assert "no checkpoint" in onward("inspect", "ckpt_path=last", status=2).output


def test_a_callback_that_forgets_its_state_is_caught(onward):
    output = onward(*DRILL, "callbacks.nudge.remembers=false", status=1).output
    assert "identical" not in output
    assert (
        "first at step 2, after the resume at step 1" in output
        or "first at step 3, after" in output
    )
    assert "state_dict.layers.0.weight" in output


def test_wrong_settings_are_the_users_error(onward):
    assert "cannot be shared equally" in onward(*DRILL, "trainer.devices=5", status=2).output
