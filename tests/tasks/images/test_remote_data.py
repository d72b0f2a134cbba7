"""Images in a mock S3 and on a web server, behind delays and outages."""

import http.server
import shutil
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest

from onward.engine.cache import size_of
from onward.engine.checkpoint import remote
from onward.engine.errors import OnwardError, UserError
from onward.tasks.images.data.storage import location
from tests.runs import SELF_KILL, assert_same_runs, summary
from tests.s3 import Network, running_s3
from tests.tasks.images.data.building import build, plain_pixels, write_classes, write_shards
from tests.tasks.images.data.test_packed_sources import write_shard

pytestmark = pytest.mark.slow
TRAIN = ("train", "model=small_cnn", "threads=1", "logger=csv", "data.batch_size=16")
TRAIN += ("data.image_size=16", "trainer.max_epochs=2", "checkpoint.every_n_steps=2")
OUTPUTS = ("output=scores.json", "predictions=rows.csv", "report=page.html")
RESUME = ("train", "run_dir=run", "ckpt_path=last")


@pytest.fixture(scope="module")
def s3():
    with running_s3() as server:
        yield server


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), classes=3, shards_a_class=8, each=10)


@pytest.fixture(scope="module")
def url(s3, shards):
    return s3.upload(shards, "shards")


@pytest.fixture
def network(s3, monkeypatch, tmp_path):
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    with Network(s3.port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.env["AWS_ENDPOINT_URL"])
        yield relay


@pytest.mark.parametrize("name", ["folders", "a.zip", "a.tar.gz", "shards", "parquet", "b.parquet"])
def test_a_url_gives_what_the_local_files_give(s3, network, tmp_path, name):
    write_classes((root := tmp_path / "data") / "folders", cat=5, dog=5)
    for form in ("zip", "gztar"):
        shutil.make_archive(root / "a", form, root / "folders")
    write_shards(root / "shards", each=3)
    write_shard(root / "parquet/train-0.parquet", ["a", "b"] * 5)
    write_shard(root / "b.parquet", ["a", "b"] * 5)
    there, here = build(f"{s3.upload(root, tmp_path.name)}/{name}", cache_gb=1), build(root / name)
    assert there.description() == here.description()
    assert np.array_equal(plain_pixels(there), plain_pixels(here))


def test_a_table_at_a_url_labels_the_images_beside_it(s3, network, tmp_path):
    files = sorted(write_classes(root := tmp_path / "data", images=12).rglob("*.png"))
    rows = [f"{file.name},{'ab'[number % 2]}" for number, file in enumerate(files)]
    (root / "mine.csv").write_text("\n".join(["file,label", *rows]))
    assert build(None, labels=f"{s3.upload(root, 'table')}/mine.csv").classes == ["a", "b"]


def test_shards_are_downloaded_once_and_several_at_a_time(network, url, shards):
    network.delay = 0.1
    build(url)
    assert network.received < 1.1 * size_of(shards) and network.most_waiting >= 4


def test_a_missing_bucket_and_a_long_outage_name_their_cause(network, url, monkeypatch):
    with pytest.raises(UserError, match=r"(?s)s3://nowhere/x cannot be read.*URL"):
        build("s3://nowhere/x")
    monkeypatch.setattr(location, "PATIENCE", 1)
    monkeypatch.setattr(remote, "STALL_SECONDS", 1)
    network.state = "silent"
    with pytest.raises(OnwardError, match=r"(?s)could not be read for.*no answer.*ckpt_path=last"):
        build(url)


def test_an_outage_is_never_taken_for_a_damaged_image(network, url, shards, monkeypatch):
    monkeypatch.setattr(remote, "STALL_SECONDS", 1)
    data = build(url, cache_gb=0, decode_first=False)
    for state in ("down", "silent"):
        network.state, network.refused = state, 0
        threading.Timer(1.5, setattr, (network, "state", "up")).start()
        pixels = data.datasets["train"].plain(5)
        assert network.refused and pixels.equal(build(shards).datasets["train"].plain(5))


def test_killed_three_times_on_two_ranks_with_an_empty_cache(
    onward, tmp_path, network, url, shards
):
    words = (*TRAIN, "trainer.devices=2", "data.decode_first=false", "data.num_workers=1")
    onward(*words, f"data.root={url}", "run_dir=unbroken", SELF_KILL.format([]))
    network.delay, killed = 0.02, SELF_KILL.format("[3,11,19]")
    onward(*words, f"data.root={url}", "run_dir=run", killed, status=-signal.SIGKILL)
    for number, status in enumerate((-signal.SIGKILL, -signal.SIGKILL, 0)):
        command = onward.start(*RESUME, killed, env={"ONWARD_CACHE": str(tmp_path / str(number))})
        if number == 1:
            before = network.received
            command.wait_until(lambda: network.received > before + 100_000)  # noqa: B023
            network.state = "down"
            command.wait_until(lambda: network.refused > 3)
            network.state = "up"
        assert "Reading archives" not in command.finish(status).output
        assert not list(tmp_path.glob(f"{number}/listings/*/[!.]*"))  # no shard was scanned again
    assert_same_runs(tmp_path / "unbroken", tmp_path / "run")


def test_a_small_cache_keeps_its_bound_and_changes_no_bit(onward, tmp_path, network, url, shards):
    words = (*TRAIN, "data.decode_first=false", "data.num_workers=0")
    onward(
        *words, f"data.root={shards}", "run_dir=local", env={"ONWARD_CACHE": str(tmp_path / "c")}
    )
    bound, sizes = size_of(shards) // 2, []
    command = onward.start(
        *words, f"data.root={url}", "run_dir=run", f"data.cache_gb={bound / 1e9}"
    )
    while command.process.is_alive():
        folders = list(tmp_path.glob("cache/pictures/*/"))
        sizes.append(sum(map(size_of, folders)))
        time.sleep(0.02)
    command.finish()
    assert bound / 4 < max(sizes) < 1.1 * bound
    assert summary(tmp_path / "run")["metrics"] == summary(tmp_path / "local")["metrics"]


def test_a_signed_url_is_read_and_stored_nowhere(onward, tmp_path):
    write_classes(tmp_path / "photos", cat=10, dog=10)
    shutil.make_archive(tmp_path / "site/photos", "zip", tmp_path / "photos")
    paths = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            paths.append(self.path)

    handler = partial(Handler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        secret, env = "c2lnbmF0dXJlMTIz", {"ONWARD_CACHE": str(tmp_path / "cache")}
        root = f"data.root=http://127.0.0.1:{server.server_port}/photos.zip?sig={secret}"
        output = onward(*TRAIN, root, env=env).output
        (run,) = (tmp_path / "runs").iterdir()
        output += onward("eval", f"ckpt_path={run}", root, *OUTPUTS, env=env).output
        server.shutdown()
    assert paths and all(secret in path for path in paths)
    assert secret not in output and run.name.endswith("_photos.zip")
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and secret.encode() in p.read_bytes()]
