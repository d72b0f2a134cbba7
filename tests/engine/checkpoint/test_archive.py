import collections
import os
import threading

import pytest
import torch

from onward.engine.checkpoint import store
from onward.engine.checkpoint.archive import read_archive, write_archive
from onward.engine.checkpoint.format import DamagedCheckpoint
from onward.engine.checkpoint.snapshot import Snapshots
from onward.engine.checkpoint.writer import DurableWriter
from onward.engine.errors import UserError


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def file(tmp_path):
    write_archive({"weights": torch.arange(40.0)}, tmp_path / "a.ckpt")
    return tmp_path / "a.ckpt"


def test_plain_torch_opens_it(file):
    assert torch.load(file, weights_only=True)["weights"].tolist() == list(range(40))


def test_a_flipped_bit_in_any_byte_is_noticed(file):
    sound = file.read_bytes()
    for place in range(len(sound)):
        file.write_bytes(
            sound[:place] + bytes([sound[place] ^ 1 << place % 8]) + sound[place + 1 :]
        )
        with pytest.raises(DamagedCheckpoint):
            read_archive(file)


def test_a_cut_at_any_length_is_noticed(file):
    for length in reversed(range(file.stat().st_size)):
        os.truncate(file, length)
        with pytest.raises(DamagedCheckpoint):
            read_archive(file)


def test_a_file_saved_again_by_torch_is_still_verified(file):
    torch.save({"weights": torch.full((100,), 7, dtype=torch.uint8)}, file)
    assert read_archive(file)["weights"].sum() == 700
    file.write_bytes(file.read_bytes().replace(bytes([7] * 100), bytes([7] * 99 + [6])))
    with pytest.raises(DamagedCheckpoint):
        read_archive(file)


def test_pickled_code_is_named_and_never_run(file, tmp_path):
    torch.save({"state_dict": Trap(tmp_path / "sprung")}, file)
    with pytest.raises(UserError, match=r"pickled code.*mkdir"):
        read_archive(file)
    assert not (tmp_path / "sprung").exists()


def test_a_save_returns_before_the_write_and_holds_the_values_of_that_moment(tmp_path):
    writer, weight, release = DurableWriter(), torch.zeros(4), threading.Event()
    contents = {"state_dict": {"weight": weight}, "global_step": 1}
    writer.save_checkpoint(contents, tmp_path / "a.ckpt", {"then": release.wait})
    weight += 1  # the writer's thread cannot have finished: it is waiting for us
    release.set()
    writer.wait()
    assert read_archive(tmp_path / "a.ckpt")["state_dict"]["weight"].tolist() == [0] * 4


def test_snapshots_reuse_their_memory():
    snapshots, weight = Snapshots(), torch.ones(3)
    first = snapshots.take({"weight": weight})["weight"]
    second = snapshots.take({"weight": weight * 2})["weight"]
    assert first.data_ptr() == second.data_ptr() != weight.data_ptr()
    assert second.tolist() == [2, 2, 2]


def test_a_value_that_could_not_be_loaded_is_refused_at_the_save():
    with pytest.raises(UserError, match=r"\['callbacks'\]\['queue'\] is a deque"):
        Snapshots().take({"callbacks": {"queue": collections.deque()}})


def test_aliases_are_copies_where_there_are_no_hard_links(file, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    store.link(file, file.with_name("last.ckpt"))
    assert file.with_name("last.ckpt").read_bytes() == file.read_bytes()
