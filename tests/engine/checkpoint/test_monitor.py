import pytest

from onward.engine.checkpoint.monitor import choose_monitor, direction


@pytest.mark.parametrize(
    ("names", "mode"),
    [
        ("val/loss val_loss val/wer val/nll val/top1_error val/dice_loss val/rmse valLoss", "min"),
        ("val/ppl val/fid val/MeanAbsoluteError val/brier_score val/loss/dataloader_idx_1", "min"),
        ("val/acc val/recall/terrier val/recall/loss val/mIoU val/MulticlassF1Score", "max"),
        ("val/map_50 val/acc5 val/top5 val/r2 val/psnr val/acc_best", "max"),
        ("val/terrier val/index val/power val/gap", None),
    ],
)
def test_the_direction_follows_whole_words(names, mode):
    assert {name: direction(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.parametrize(
    ("logged", "chosen"),
    [
        ("val_acc val_loss val_kl_loss", "val_loss"),
        ("valid_loss valid_loss_epoch", "valid_loss"),
        ("val/loss/dataloader_idx_1 val/loss/dataloader_idx_0", "val/loss/dataloader_idx_0"),
        ("Loss/val val/acc", "Loss/val"),
        ("val/recon_loss val/acc", "val/recon_loss"),
        ("val/wer val/index", "val/wer"),
        ("val/g_loss val/d_loss", None),
        ("val/acc val/f1", None),
        ("", None),
    ],
)
def test_the_monitor_is_chosen_only_where_that_is_plain(logged, chosen):
    assert choose_monitor(logged.split()) == chosen
