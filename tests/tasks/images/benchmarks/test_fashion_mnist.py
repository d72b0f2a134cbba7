import gzip
import json
import struct

import numpy as np


def write_archives(folder, part, count):
    """Noise in the data set's own format, with a bright row whose place is the class."""
    labels = np.arange(count, dtype=np.uint8) % 10
    images = np.random.default_rng(count).integers(0, 64, (count, 28, 28), dtype=np.uint8)
    images[np.arange(count), 4 + 2 * labels] = 255
    for name, array in (("images-idx3", images), ("labels-idx1", labels)):
        header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
        (folder / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))


def test_the_experiment_learns_and_its_checkpoint_scores_the_same_again(onward, tmp_path):
    (tmp_path / "data").mkdir()
    write_archives(tmp_path / "data", "train", 200)
    write_archives(tmp_path / "data", "t10k", 50)
    short = ("trainer.max_epochs=3", "data.batch_size=16", "threads=1", "logger=csv")
    onward("train", "experiment=fashion_mnist", "data.root=data", "run_dir=run", *short)
    accuracy = json.loads((tmp_path / "run/summary.json").read_text())["metrics"]["test/acc"]
    assert accuracy > 0.9
    assert f"{accuracy:.4f}" in onward("eval", "run_dir=run", "ckpt_path=best").output
