import pickle
import shutil

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.checkpoint.format import DamagedCheckpoint
from onward.engine.hardware.sharding import units
from tests.engine.hardware.tasks import NOISY, assert_all_gone, model, resume, strike
from tests.runs import assert_same_runs, load

slow = pytest.mark.slow
EMA = "+callbacks.ema._target_=onward.engine.recipe.ema.WeightEma"
TWO = (*NOISY, "trainer.devices=2", "trainer.gradient_clip_val=0.5", EMA)
FSDP = (*TWO, "trainer.strategy=fsdp")
SHARDED = (*FSDP, "checkpoint.sharded=true")


@pytest.fixture(scope="module")
def unbroken(module_onward):
    module_onward(*SHARDED, "run_dir=whole")
    return module_onward.cwd / "whole"


def test_blocks_are_units_unless_they_share_weights():
    blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 1, 8) for _ in range(3))
    blocks[2].linear1.weight = blocks[1].linear1.weight
    network = nn.Sequential(nn.Linear(8, 8), blocks, nn.Linear(1024, 1024))
    assert units(network) == [blocks[0], network[2]]


@slow
def test_fsdp_trains_and_clips_as_ddp_does(onward, tmp_path):
    for strategy in ("ddp", "fsdp"):
        onward(*TWO, "optimizer=sgd", f"trainer.strategy={strategy}", f"run_dir={strategy}")
    ddp, fsdp = (load(tmp_path / strategy) for strategy in ("ddp", "fsdp"))
    torch.testing.assert_close(fsdp["state_dict"], ddp["state_dict"])
    torch.testing.assert_close(fsdp["current_model_state"], ddp["current_model_state"])


@slow
@pytest.mark.parametrize("settings", [FSDP, SHARDED], ids=["full", "sharded"])
def test_both_kinds_resume_exactly(onward, tmp_path, unbroken, settings):
    onward(*settings, "run_dir=run", env=strike(1, 7, "SIGKILL"), status=1)
    assert_all_gone(tmp_path / "run")
    onward(*resume("run"))
    assert (tmp_path / "run/checkpoints/last.ckpt").is_dir() == (settings is SHARDED)
    assert_same_runs(unbroken, tmp_path / "run")


@slow
def test_float16_with_accumulation_skips_an_overflow_on_every_shard(onward, tmp_path):
    settings = (*NOISY, "trainer.devices=2", "trainer.strategy=fsdp", model("Overflowing"))
    settings += ("trainer.precision=16-mixed", "amp.force=true", "amp.init_scale=64")
    settings += ("trainer.gradient_clip_val=0.1", "trainer.gradient_clip_algorithm=value")
    onward(*settings, "trainer.accumulate_grad_batches=2", "run_dir=run")
    scaler = load(tmp_path / "run")["MixedPrecision"]
    assert (scaler["scale"], scaler["skipped_steps"]) == (32, 1)


@slow
def test_shards_move_to_other_process_counts_with_their_moments(onward, tmp_path):
    onward(*SHARDED, "run_dir=run", env=strike(1, 3, "SIGTERM"), status=143)
    onward(*resume("run", "trainer.devices=3"), env=strike(2, 7, "SIGTERM"), status=143)
    assert len(list(tmp_path.glob("run/checkpoints/last.ckpt/*.distcp"))) == 3
    onward(*resume("run", "trainer.devices=1"))
    assert load(tmp_path / "run")["optimizer_states"][0]["state"][0]["step"] == 12


@slow
@pytest.mark.parametrize("damage", ["flip", "lose_shard", "lose_index"])
def test_a_damaged_folder_is_noticed(tmp_path, unbroken, damage):
    folder = shutil.copytree(unbroken / "checkpoints" / "last.ckpt", tmp_path / "copy.ckpt")
    shard = next(folder.glob("__1_*.distcp"))
    if damage == "flip":
        content = bytearray(shard.read_bytes())
        content[len(content) // 2] ^= 1
        shard.write_bytes(content)
    else:
        (shard if damage == "lose_shard" else folder / "index.pt").unlink()
    with pytest.raises(DamagedCheckpoint):
        read_checkpoint(folder)


@slow
def test_a_resume_falls_back_past_a_damaged_folder(onward, tmp_path, unbroken):
    onward(*SHARDED, "run_dir=run", env=strike(0, 6, "SIGTERM"), status=143)
    next(tmp_path.glob("run/checkpoints/step-00000006.ckpt/*.distcp")).write_bytes(b"cut")
    assert "at step 5" in onward(*resume("run")).output
    assert_same_runs(unbroken, tmp_path / "run")


@slow
def test_a_failed_write_leaves_earlier_folders_and_no_part(onward, tmp_path):
    settings = [word for word in SHARDED if not word.startswith("model.width")]
    env = {"SABOTAGE": "on_train_batch_end 3 fill_disk"}
    result = onward(*settings, "run_dir=run", env=env, status=1)
    assert "Every earlier checkpoint is intact" in result.output
    assert read_checkpoint(tmp_path / "run/checkpoints/last.ckpt").step == 2
    assert not list(tmp_path.glob("run/checkpoints/.*"))


@slow
def test_torch_reads_the_shards_and_we_never_read_its_pickle(tmp_path, unbroken):
    folder = shutil.copytree(unbroken / "checkpoints" / "last.ckpt", tmp_path / "copy.ckpt")
    dcp_to_torch_save(folder, tmp_path / "whole.pt")
    theirs = torch.load(tmp_path / "whole.pt", weights_only=True)["state_dict.layers.0.weight"]
    (folder / ".metadata").write_bytes(pickle.dumps(None)[:-1])  # cannot be unpickled
    assert torch.equal(read_checkpoint(folder).contents["state_dict"]["layers.0.weight"], theirs)


@slow
def test_what_cannot_be_sharded_is_refused(onward):
    assert "cannot shard temperature" in onward(*FSDP, model("WithScalar"), status=2).output
