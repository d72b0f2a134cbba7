"""`onward serve`, over real HTTP on the loopback interface."""

import http.client
import io
import json
import re
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

from onward import load
from onward.inference import without_torch
from onward.inference.manifests import ModuleManifest, find_export
from tests.processes import PROJECT, importing

LIMITS = ("limits.body_mb=0.1", "limits.megapixels=1", "limits.queue=16")
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
ONNX = Path(__file__).parents[1] / "samples/format-1/a5c0db3/finished-onnx"
WITHOUT_TORCH = """
import sys
from onward.cli import main
main()
print("Imported:", *{"torch", "lightning", "onnx"} & sys.modules.keys())
"""


class Client:
    def __init__(self, output):
        self.port = int(re.search(r"http://127\.0\.0\.1:(\d+)", output)[1])

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def ask(self, body=None, path="/predict", headers=None):
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return response.status, json.load(response)


class Server(Client):
    def __init__(self, onward, model, *words):
        self.command = onward.start("serve", f"ckpt_path={model}", "port=0", *words)
        self.command.wait_until(lambda: "curl" in self.command.output)
        super().__init__(self.command.output)


@pytest.fixture(scope="module")
def server(module_onward, trained):
    return Server(module_onward, trained, *LIMITS)


@pytest.fixture(scope="module")
def files(images):
    return sorted(images.glob("val/*/*.png"))


def form(*contents, name='; filename="p.png"'):
    head = f'--edge\r\nContent-Disposition: form-data; name="files"{name}\r\n\r\n'.encode()
    return b"".join(head + content + b"\r\n" for content in contents) + b"--edge--\r\n"


def blank(side):
    Image.new("1", (side, side)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_a_body_and_a_form_get_the_models_own_answers(server, trained, files):
    expected = load(trained).predict(files, top_k=2)
    status, whole = server.ask(form(*(f.read_bytes() for f in files)), "/predict?top_k=2", FORM)
    assert status == 200
    for found, wanted in zip(whole["predictions"], expected, strict=True):
        assert list(found) == ["label", "confidence", "top"]
        assert (found["label"], found["confidence"]) == (
            wanted.label,
            pytest.approx(wanted.confidence, abs=1e-5),
        )
        assert dict(found["top"]) == pytest.approx(dict(wanted.top), abs=1e-5)
    (alone,) = server.ask(files[-1].read_bytes())[1]["predictions"]
    assert (alone["label"], len(alone["top"])) == ("owl", 3)


def test_a_forms_text_and_its_empty_file_field_are_ignored(server, files):
    image, end = files[0].read_bytes(), b"--edge--\r\n"
    parts = form(b"a note", name=""), form(image), form(b"", name='; filename=""')
    body = b"".join(part.removesuffix(end) for part in parts) + end
    assert server.ask(body, headers=FORM) == server.ask(image)


def test_bad_requests_get_a_reason_and_harm_no_other(server, trained, files):
    good, labels = [f.read_bytes() for f in files], [p.label for p in load(trained).predict(files)]
    bad = [
        (b"", {}, 400, "empty file"),
        (good[0][:200], {}, 400, "cut short"),
        (blank(1500), {}, 413, "2.2 megapixels"),
        (bytes(100_001), {}, 413, "0.1 MB"),
        (iter([bytes(60_000)] * 2), {}, 413, "0.1 MB"),
        (form(good[0], b"text"), FORM, 400, "File 2 (p.png)"),
        (form(*[good[0]] * 17), FORM, 413, "16 files"),
        (form(), FORM, 400, ""),
        (b"no form", FORM, 400, ""),
    ]
    with ThreadPoolExecutor(6) as pool:
        served = pool.map(server.ask, good * 4)
        for body, headers, status, said in bad:
            found, answer = server.ask(body, headers=headers)
            assert found == status and said in answer["detail"], answer
        assert [answer["predictions"][0]["label"] for _, answer in served] == labels * 4
    for query in ("top_k=0", "top_k=", "top_k=1.5", "top_k=1&topk=2", "reject"):
        status, answer = server.ask(good[0], f"/predict?{query}")
        assert status == 422 and query.split("&")[-1].split("=")[0] in answer["detail"]
    assert server.ask(path="/health?verbose=1")[0] == 422
    assert server.ask(path="/health")[1]["queued"] == 0


def test_it_opens_no_path_and_fetches_no_url(server, files):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for place in (str(files[0]), f"http://127.0.0.1:{listener.getsockname()[1]}/p.png"):
            assert server.ask(place.encode())[0] == 400
            assert server.ask(json.dumps({"url": place, "path": place}).encode())[0] == 400
            assert server.ask(form(place.encode(), name=""), headers=FORM)[0] == 400
            assert server.ask(form(b"", name=f'; filename="{place}"'), headers=FORM)[0] == 400
        assert not select.select([listener], [], [], 0)[0]


def test_it_describes_itself(server):
    health, api = (server.ask(path=path)[1] for path in ("/health", "/openapi.json"))
    assert (health["status"], health["classes"]) == ("ok", ["cat", "dog", "owl"])
    assert "limits.megapixels=1," in api["info"]["description"]
    assert "multipart/form-data" in api["paths"]["/predict"]["post"]["requestBody"]["content"]
    with server.connect() as connection:
        connection.request("GET", "/docs")
        page = connection.getresponse().read()
    assert b"openapi.json" in page and b'type="file"' in page and b"//" not in page
    assert "confidence" in api["components"]["schemas"]["Answer"]["properties"]


def test_an_onnx_export_is_served_without_torch(files, tmp_path):
    words = ["serve", f"ckpt_path={ONNX}", "port=0", "reject=0.4", "threads=1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-uc", WITHOUT_TORCH, *words]
    with subprocess.Popen(command, cwd=tmp_path, env=importing(PROJECT), **pipes) as process:
        try:
            client = Client(process.stdout.readline())
            status, whole = client.ask(form(*(f.read_bytes() for f in files)), headers=FORM)
        finally:
            process.terminate()
        assert process.stdout.read().endswith("Imported:\n")
    assert status == 200
    expected = load(ONNX).predict(files, reject=0.4)
    assert [(one["label"], one["known"], one["confidence"]) for one in whole["predictions"]] == [
        (one.label, one.known, pytest.approx(one.confidence, abs=1e-5)) for one in expected
    ]


def test_an_own_modules_program_needs_no_torch_if_it_gives_logits(files, monkeypatch):
    monkeypatch.setattr(without_torch, "return_freed_memory", lambda: None)  # it would outlast us
    model, manifest = find_export(ONNX)

    def opened(classes, task="onward.tasks.images.task.PictureTask"):
        about = {"classes": classes, "preprocessing": manifest.preprocessing}
        own = ModuleManifest("onnx", {"data": {"_task_": task}}, [], about, None, {}, "")
        return without_torch.lean_predictor((model, own), "cpu", 1, rejects=False)

    assert opened(manifest.classes).predict(files[0]) == load(ONNX).predict(files[0])
    assert opened(["too", "few"]) is None and opened(manifest.classes, task=None) is None


def test_sigterm_finishes_what_is_in_flight(onward, trained, files):
    server, body = Server(onward, trained, "reject=0.2"), files[0].read_bytes()
    with server.connect() as connection:
        headers = {"Content-Length": str(len(body)), "Expect": "100-continue"}
        connection.request("POST", "/predict", body[:-1], headers)
        assert select.select([connection.sock], [], [], 120)[0]  # the server has begun to read
        server.command.send(signal.SIGTERM)
        server.command.wait_until(lambda: "Stopping" in server.command.output)
        with pytest.raises(ConnectionError):
            server.command.wait_until(lambda: not server.ask(path="/health"))
        connection.send(body[-1:])
        (answer,) = json.load(connection.getresponse())["predictions"]
    assert answer["label"] == "cat" and "known" in answer
    server.command.finish(143)


def test_a_taken_port_is_explained(onward, server, trained):
    words = ("serve", f"ckpt_path={trained}", f"port={server.port}")
    assert "port=0 takes any" in onward(*words, status=2).output
