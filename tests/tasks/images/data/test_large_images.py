import multiprocessing
import resource
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

from onward.engine.errors import OnwardError
from onward.tasks.images.data import decode as decoding
from onward.tasks.images.data import memory
from onward.tasks.images.data.decode import decode
from onward.tasks.images.data.sources import list_images
from tests.tasks.images.image_folders import write_images

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces memory limits")
SIDE = 3000
CLEAR = {"transparency": 1}


def noise(mode, size=(70, 45)):
    random = np.random.default_rng(0)
    if mode in ("I", "F"):  # outside the usual ranges, and with the extremes in different tiles
        values = random.normal(0, 10**5, size[::-1]).astype("int32" if mode == "I" else "float32")
        return Image.fromarray(values)
    image = Image.frombytes(mode, size, random.bytes(4 * size[0] * size[1]))
    if mode in ("P", "PA"):
        image.putpalette(random.bytes(768))
    return image


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *((mode, "PNG", {}) for mode in ("RGBA", "LA", "I;16")),
        *((mode, "TIFF", {}) for mode in ("PA", "I", "F", "I;16B")),
        *((mode, "PNG", CLEAR) for mode in ("P", "L", "1")),
        ("P", "GIF", CLEAR),
        ("P", "PNG", {"transparency": bytes(range(256))}),
        ("RGB", "PNG", {"transparency": noise("RGB").getpixel((40, 40))}),
        ("I;16", "PNG", {"transparency": noise("I;16").getpixel((40, 40))}),
    ],
)
def test_tiles_give_the_pixels_of_the_whole(tmp_path, monkeypatch, mode, kind, options):
    noise(mode).save(path := tmp_path / "image", kind, **options)
    whole = decode(path)
    monkeypatch.setattr(decoding, "TILE", 16)
    assert decode(path).tobytes() == whole.tobytes()


def decode_within(path, room):
    Image.init()
    limit = psutil.Process().memory_info().data + room
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    return decode(path).size


@pytest.fixture
def limited():
    """`decode_within`, in a new process that has no freed memory to draw on."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        yield lambda path, room: pool.submit(decode_within, path, room).result()


@pytest.mark.slow
@linux
@pytest.mark.parametrize(
    ("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", CLEAR), ("I;16", CLEAR), ("RGB", {})]
)
def test_an_image_takes_two_copies_of_its_pixels(tmp_path, limited, mode, options):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new(mode, (SIDE, SIDE + 1)).save(tmp_path / "a.png", exif=exif, **options)
    assert limited(tmp_path / "a.png", 10 * SIDE**2) == (SIDE + 1, SIDE)


CODECS = {
    "a.png": {},
    "progressive.jpg": {"progressive": True, "subsampling": 0},
    "a.jp2": {},
}


@pytest.mark.slow
@linux
@pytest.mark.parametrize("name", CODECS)
def test_a_codec_without_memory_does_not_make_an_image_unreadable(tmp_path, limited, name):
    Image.new("RGB", (SIDE, SIDE)).save(tmp_path / name, **CODECS[name])
    with pytest.raises(OnwardError, match=f"not enough memory to decode .*{name}"):
        limited(tmp_path / name, 6 * SIDE**2)


@linux
def test_a_containers_limit_is_heeded_and_a_parquet_row_is_named(tmp_path, monkeypatch):
    Image.new("1", (5000, 5000)).save(path := tmp_path / "a.png")
    table = pa.table({"image": [path.read_bytes()], "label": ["cat"]})
    pq.write_table(table, tmp_path / "all.parquet")
    source = list_images(tmp_path).store.fetch("all.parquet#000000")
    used = psutil.Process().memory_info()
    monkeypatch.setattr(memory, "cgroup_memory", lambda: [used.rss - used.shared + 50 * 10**6])
    with pytest.raises(OnwardError, match=r"not enough memory to decode .*all\.parquet#000000"):
        decode(source)
    monkeypatch.setattr(memory, "cgroup_memory", lambda: [used.rss + 200 * 10**6])
    assert decode(source).size == (5000, 5000)


@pytest.mark.parametrize(("side", "together"), [(5, 4), (7, 2), (20, 1)])
def test_threads_share_a_budget_of_pixels(monkeypatch, side, together):
    monkeypatch.setattr(memory, "budget", memory.PixelBudget(100))
    monkeypatch.setattr(memory, "LARGE", 0)
    inside, counts, everyone = [], [], threading.Barrier(4)

    def hold(_):
        inside.append(None)
        counts.append(len(inside))
        with suppress(threading.BrokenBarrierError):
            everyone.wait(0.3 if together < 4 else 60)
        inside.pop()
        return Image.new("RGB", (1, 1))

    monkeypatch.setattr(decoding, "_rgb", hold)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(decode, [Image.new("RGB", (side, side))] * 4))
    assert max(counts) == together


@linux
@pytest.mark.slow
def test_train_and_predict_name_the_image_and_later_use_it(onward, tmp_path):
    write_images(tmp_path / "photos")
    Image.new("1", (20_000, 20_000)).save(tmp_path / "photos/cat/huge.png")

    def short_of_memory(*words):
        command = onward.start(*words)
        limit = psutil.Process(command.pid).memory_info().data + 1500 * 10**6
        resource.prlimit(command.pid, resource.RLIMIT_DATA, (limit, limit))
        output = command.finish(status=1).output
        assert "not enough memory to decode" in output and "photos/cat/huge.png" in output
        assert "Traceback" not in output

    train = ("train", "data.root=photos", "model=small_cnn", "trainer.max_steps=1", "threads=1")
    short_of_memory(*train, "run_dir=short")
    onward(*train, "run_dir=run")
    assert "cat/huge.png" in (tmp_path / "run/split.jsonl").read_text()
    short_of_memory("predict", "run_dir=run", "input=photos")
