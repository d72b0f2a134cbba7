import csv
import io
import json
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from onward.engine.errors import UserError
from onward.inference.prediction_files import WRITERS, Predictions, join, nested, plain, write_csv
from tests.inference.own_runs import CODE, CONF, best_net, rows, train, write_project


def names(count):
    return [f"=row {number}" for number in range(count)]


def test_each_loaders_outputs_keep_their_nesting_and_their_order(command, run, tmp_path):
    (tmp_path / "out.pt").write_text("mine")
    said = command("predict", "data.counts=[20,7]", "output=out.pt")
    assert "Predicted 27 samples" in said and (tmp_path / "out.pt.old").read_text() == "mine"
    for found, count in zip(
        torch.load(tmp_path / "out.pt", weights_only=True), (20, 7), strict=True
    ):
        expected = best_net(run)(rows(count)) + 1  # which its hook adds
        assert found["name"] == names(count)
        assert_close(found["scores"], (expected, expected.argmax(1)))


def test_without_an_output_the_rows_are_printed(command, run):
    hook, model, *lines = command("predict", "data.counts=[3]").splitlines()
    assert model.startswith("Model: ") and hook == "the hook ran"  # on stderr
    table = list(csv.DictReader(lines))
    assert list(table[0]) == ["name", "scores_0_0", "scores_0_1", "scores_1", "noise"]
    assert [row["name"] for row in table] == [f"'{name}" for name in names(3)]
    found = torch.tensor([float(row["scores_0_1"]) for row in table])
    assert found.equal(best_net(run)(rows(3))[:, 1] + 1)


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("input=.", "Nothing reads input="),
        ("output=out.txt", "End it in .pt"),
        ("output={run}/checkpoints/best.ckpt", "belongs to a run"),
        ("data.counts=[0]", "gave no samples"),
    ],
)
def test_mistakes_get_one_message(command, run, word, said):
    assert said in command("predict", word.format(run=run), status=2)


@pytest.mark.slow
def test_data_without_a_predict_dataloader_is_told_so(onward, tmp_path):
    write_project(tmp_path, data="TrainingData")
    train(onward)
    assert "data has no predict_dataloader" in onward("predict", CONF, status=2).output


@pytest.mark.slow
def test_any_number_of_processes_gives_the_same_bits(command, late_run, tmp_path):
    for size in (1, 2, 3):
        words = ("data.counts=[20,2]", f"trainer.devices={size}", f"output={size}.csv")
        command("predict", *words, run=late_run)
    one, two, three = ((tmp_path / f"{size}.csv").read_text() for size in (1, 2, 3))
    assert one == two == three
    table = [(row["dataloader_idx"], row["name"][1:]) for row in csv.DictReader(one.splitlines())]
    assert table == [("0", name) for name in names(20)] + [("1", name) for name in names(2)]


@pytest.mark.slow
def test_a_stream_is_read_by_one_process(command, tmp_path):
    said = command("predict", "data.stream=true", "trainer.devices=2", "output=out.pt")
    assert "One process predicts" in said
    assert torch.load(tmp_path / "out.pt")["name"] == names(20)


@pytest.mark.slow
def test_a_prediction_writer_gets_each_index_once(command, tmp_path):
    writer = f"+callbacks.writer={{_target_:{CODE}.Writer,write_interval:epoch}}"
    command("predict", writer, "trainer.devices=2", "output=out.pt")
    (batches,) = torch.load(tmp_path / "indices.pt")
    assert [index for batch in batches for index in batch] == list(range(20))


Pair = namedtuple("Pair", ["left", "right"])
OUTPUTS = {  # for a batch of indices; what three samples make of it; and their rows
    "tensor": (lambda i: i * -0.1, torch.arange(3) * -0.1, "prediction|-0.0|-0.1|-0.2"),
    "array": (lambda i: i.numpy(), torch.arange(3), "prediction|0|1|2"),
    "half": (lambda i: i.bfloat16(), torch.arange(3).bfloat16(), "prediction|0.0|1.0|2.0"),
    "paths": (lambda i: [Path(f"{n}") for n in i], ["0", "1", "2"], "prediction|0|1|2"),
    "list of fields": (
        lambda i: [i, -i],
        [torch.arange(3), -torch.arange(3)],
        "prediction_0,prediction_1|0,0|1,-1|2,-2",
    ),
    "named tuple": (
        lambda i: Pair(i, np.float32(len(i))),
        {"left": torch.arange(3), "right": [2.0, 2.0, 1.0]},
        "left,right|0,2.0|1,2.0|2,1.0",
    ),
    "a dict a sample": (
        lambda i: [{"@": torch.arange(n)} for n in i],
        [{"@": torch.arange(n)} for n in range(3)],
        "'@_0,'@_1|,|0,|0,1",
    ),
    "padded by batch": (
        lambda i: torch.ones(len(i), 3 - len(i), dtype=torch.int64),
        [torch.tensor([1]), torch.tensor([1]), torch.tensor([1, 1])],
        "prediction_0,prediction_1|1,|1,|1,1",
    ),
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_outputs_of_any_nesting_are_joined_by_sample(kind, tmp_path):
    step, expected, table = OUTPUTS[kind]
    loaders = [Predictions(join([plain(step(i)) for i in torch.arange(3).split(2)], [2, 1]), 3)]
    for suffix, write in WRITERS.items():
        write(loaders, tmp_path / f"out{suffix}")
    assert repr(torch.load(tmp_path / "out.pt", weights_only=True)) == repr(expected)
    assert "|".join((tmp_path / "out.csv").read_text().splitlines()) == table
    assert len(list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))) == 3


def test_two_fields_are_not_taken_for_the_two_samples_of_a_batch():
    logits = torch.ones(2, 2)
    assert repr(nested(join([(logits, ("a", "b"))], [2]))) == repr((logits, ["a", "b"]))
    assert nested(join([[[1, 2], [3, 4]]], [2])) == [[1, 2], [3, 4]]


def test_what_has_no_samples_is_kept_by_batch_and_makes_no_rows():
    joined = join([torch.ones(5), torch.ones(4)], [2, 2])
    assert list(map(len, nested(joined))) == [5, 4]
    with pytest.raises(UserError, match=r"output=FILE\.pt"):
        write_csv([Predictions(joined, 4)], io.StringIO())
    with pytest.raises(UserError, match="of type object"):
        plain({"a": [object()]})
