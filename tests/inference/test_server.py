"""The server's queue and connections, over real sockets, with a model that answers when told."""

import http.client
import json
import socket
import threading
import time
from contextlib import ExitStack, closing

import pytest
import uvicorn

from onward.inference.batcher import Batcher, Limits
from onward.inference.server import server_config
from tests.inference.test_batcher import Echo

HALF_HEADERS = b"POST /predict HTTP/1.1\r\nHost: here\r\nContent-Le"
HALF_BODY = HALF_HEADERS + b"ngth: 90000\r\n\r\n" + bytes(40_000)


class Model(Echo):
    classes = ()

    def prepare(self, content, _):
        return content.decode()


class Server:
    def __init__(self, undo, **limits):
        usual = {"body_mb": 1, "megapixels": 1, "queue": 2, "connections": 512}
        limits = Limits(**usual | {"upload_seconds": 600} | limits)
        self.undo, self.model = undo, Model()
        self.batcher = Batcher(self.model, batch_size=4)
        listener = undo.enter_context(socket.create_server(("127.0.0.1", 0), backlog=2048))
        self.address = listener.getsockname()
        server = uvicorn.Server(server_config(self.batcher, limits, 1, "echo"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        undo.callback(thread.join)
        undo.callback(setattr, server, "should_exit", True)
        undo.callback(self.model.may_answer.set)

    def stall(self, start):
        connection = self.undo.enter_context(socket.create_connection(self.address, 60))
        connection.sendall(start)
        return connection

    def send(self, *request):
        connection = http.client.HTTPConnection(*self.address, timeout=60)
        self.undo.enter_context(closing(connection)).request(*request)
        return connection

    def post(self, body):
        return self.send("POST", "/predict", body)

    def health(self, **wanted):
        """Once it has the values that are wanted."""
        for _ in range(6000):
            with closing(self.send("GET", "/health")) as connection:
                response = connection.getresponse()
                if wanted.items() <= (facts := json.load(response)).items():
                    return response.status, facts["status"]
            time.sleep(0.01)
        raise AssertionError(facts)


@pytest.fixture
def undo():
    with ExitStack() as stack:
        yield stack


def label(connection):
    return json.load(connection.getresponse())["predictions"][0]["label"]


def last_words(connection):
    """What the server says before it closes the connection."""
    try:
        with connection.makefile("rb") as stream:
            return stream.read()
    except ConnectionResetError:
        return b""


def test_stalled_clients_take_no_place_in_the_queue(undo):
    server = Server(undo)
    server.model.may_answer.set()
    for start in (HALF_HEADERS, HALF_BODY) * 100:
        server.stall(start)
    assert server.health(queued=0) == (200, "ok")
    assert label(server.post("good")) == "good"


def test_a_stalled_client_is_cut_off_and_one_that_waits_for_the_model_is_not(undo):
    server = Server(undo, upload_seconds=0.3)
    waiting = server.post("patient")
    assert server.model.has_begun.wait(60)
    answered = server.send("GET", "/health")
    answered.getresponse().read()
    answered.sock.sendall(HALF_HEADERS)  # of its second request
    silent, headers, body = map(server.stall, (b"", HALF_HEADERS, HALF_BODY))
    assert last_words(body).startswith(b"HTTP/1.1 408")
    assert [last_words(one) for one in (silent, headers, answered.sock)] == [b""] * 3
    server.model.may_answer.set()
    assert label(waiting) == "patient"


def test_a_connection_past_the_limit_closes_the_most_silent_that_awaits_no_answer(undo):
    server = Server(undo, connections=3)
    waiting = server.post("patient")
    assert server.model.has_begun.wait(60)
    oldest, *_ = [server.stall(b"") for _ in range(3)]
    assert last_words(oldest) == b""
    good = server.post("good")
    server.model.may_answer.set()
    assert (label(waiting), label(good)) == ("patient", "good")


def test_a_full_queue_says_so_and_a_client_that_leaves_frees_its_place_unscored(undo):
    server = Server(undo)
    first = server.post("first")
    assert server.model.has_begun.wait(60)
    leaving = server.post("left")
    assert server.health(queued=2) == (503, "full")
    refusal = server.post("refused").getresponse()
    assert (refusal.status, refusal.getheader("Retry-After")) == (503, "1")
    leaving.close()
    assert server.health(queued=1) == (200, "ok")
    last = server.post("last")
    server.health(queued=2)
    server.model.may_answer.set()
    assert (label(first), label(last)) == ("first", "last")
    assert server.model.batches == [["first"], ["last"]]
