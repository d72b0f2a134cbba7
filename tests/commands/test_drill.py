import pytest

from onward.engine.drill.course import Course, Save
from tests.runs import CONF

DRILL = ("drill", CONF, "experiment=noisy")
CODE = "tests.commands.late_callbacks"
STOCK = "lightning.pytorch.callbacks"
slow = pytest.mark.slow


def late(epoch, remembers):
    return f"+callbacks.late={{_target_:{CODE}.Late,epoch:{epoch},remembers:{remembers}}}"


@pytest.mark.slow
def test_a_sound_configuration_is_identical_and_leaves_no_run_to_continue(onward):
    output = onward(*DRILL).output
    assert "identical: after resumes at steps 3, 8, 11," in output
    assert "Not reached" not in output and "; several processes (trainer.devices=2)" in output
    assert "no checkpoint" in onward("inspect", "ckpt_path=last", status=2).output


@pytest.mark.slow
def test_a_callback_that_forgets_what_it_did_in_a_late_epoch_is_caught(onward):
    """It counts back from max_epochs, as SWA does."""
    output = onward(
        *DRILL, "trainer.max_epochs=8", late(-1, False), "drill.kills=1", status=1
    ).output
    assert "identical" not in output
    assert f"step 16, after the resume at step 15: the variable {CODE}.SWITCH.is_on." in output


@pytest.mark.slow
def test_what_lies_beyond_the_drill_is_named(onward):
    words = ("trainer.max_epochs=8", late(5, False), "drill.steps=6", "drill.kills=1")
    output = onward(*DRILL, *words, f"data._target_={CODE}.TwoLoaders").output
    assert "as far as the drill went" in output
    assert "epochs after 3 of 8 (drill.epochs=8 reaches them)" in output
    assert "steps after 6 of 32 (drill.steps=32 reaches them)" in output
    assert "what Nudge, Saboteur, Late or the model does only there" in output


@slow
def test_the_named_settings_get_there(onward):
    words = (*DRILL, "trainer.max_epochs=8", "drill.steps=6", "drill.kills=1")
    assert "The runs differ" in onward(*words, late(5, False), "drill.epochs=8", status=1).output
    output = onward(*words, late(5, True), "drill.steps=32").output
    assert "identical: after resumes at steps 31," in output and "Not reached" not in output


@slow
def test_two_optimizers_and_stock_callbacks_are_identical(onward, tmp_path):
    saver = f"{{_target_:{STOCK}.ModelCheckpoint,monitor:val/loss,save_top_k:2,dirpath:mine}}"
    words = (f"model._target_={CODE}.TwoOptimizers", "trainer.max_steps=24")
    words += (f"+callbacks.saver={saver}", f"+callbacks.timer._target_={STOCK}.Timer")
    output = onward(*DRILL, *words).output
    assert "identical: after resumes at steps 6, 16, 22," in output
    assert "Not reached" not in output and "Not compared" not in output
    assert not (tmp_path / "mine").exists()


@slow
def test_a_clock_is_no_difference_and_hides_none(onward):
    words = (*DRILL, f"+callbacks.watch._target_={CODE}.Stopwatch", "drill.kills=1")
    output = onward(*words).output
    assert "identical" in output
    assert "differ in it too: callbacks.Stopwatch.saved_at, metrics.csv's clock." in output
    output = onward(*words, late(1, False), status=1).output
    assert f"step 12, after the resume at step 11: the variable {CODE}.SWITCH.is_on." in output


@slow
def test_a_run_that_max_steps_ends_is_drilled_on_two_processes(onward):
    words = ("trainer.max_epochs=-1", "trainer.max_steps=14", "trainer.devices=2", "drill.kills=1")
    output = onward(*DRILL, *words, "trainer.accumulate_grad_batches=2").output
    assert "identical: after resumes at steps 13," in output
    assert "Not reached" not in output and "several processes" not in output


@pytest.mark.parametrize(
    ("epochs", "length", "count", "steps"),
    [(6, 2, 3, [3, 8, 11]), (1, 12, 3, [4, 7, 11]), (12, 1, 2, [5, 11]), (1, 3, 3, [1, 2])],
)
def test_kills_fall_within_and_between_epochs_and_late(epochs, length, count, steps):
    saves = [Save(step, step // length, step % length == 0) for step in range(1, epochs * length)]
    assert [kill.global_step for kill in Course(saves=saves).kills(count)] == steps


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("trainer.devices=5", "cannot be shared equally"),
        ("drill.steps=5", "from 12 up"),
        ("drill.epochs=0", "drill.epochs=0 is not possible"),
    ],
)
def test_wrong_settings_are_the_users_error(onward, word, said):
    assert said in onward(*DRILL, word, status=2).output
