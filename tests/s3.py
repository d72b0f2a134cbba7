"""A mock S3, and a bad network between it and the command."""

import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import boto3
import pytest


class S3:
    """moto's server on the loopback interface."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self.port = port
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }

    def connect(self):
        while True:
            assert self.process.poll() is None
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    break
            time.sleep(0.1)
        self.client = boto3.client("s3")
        self.client.create_bucket(Bucket="runs")

    def upload(self, folder, prefix):
        for path in sorted(filter(lambda path: path.is_file(), folder.rglob("*"))):
            key = f"{prefix}/{path.relative_to(folder).as_posix()}"
            self.client.put_object(Bucket="runs", Key=key, Body=path.read_bytes())
        return f"s3://runs/{prefix}"

    def steps(self, prefix):
        found = self.client.list_objects_v2(Bucket="runs", Prefix=f"{prefix}/checkpoints/")
        return sorted(int(entry["Key"][-13:-5]) for entry in found.get("Contents", []))


@contextmanager
def running_s3():
    server = S3()
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in server.env.items():
                patch.setenv(name, value)
            server.connect()
            yield server
    finally:
        server.process.kill()
        server.process.wait()


class Network(socketserver.ThreadingTCPServer):
    """Relays to a port on the loopback interface. Its `state` is up, down or silent."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, port, delay=0.0):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.delay, self.state = port, delay, "up"
        self.received = self.requests = self.refused = self.waiting = self.most_waiting = 0
        self.env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_address[1]}"}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, address):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as server:
            threading.Thread(target=self._answer, args=(server, client), daemon=True).start()
            while request := client.recv(65536):
                if self.state != "up":
                    self.refused += 1
                    if self.state == "down":
                        break
                    continue
                self.requests += 1
                self.waiting += 1
                self.most_waiting = max(self.most_waiting, self.waiting)
                time.sleep(self.delay)
                self.waiting -= 1
                server.sendall(request)
            server.shutdown(socket.SHUT_RDWR)

    def _answer(self, server, client):
        with suppress(OSError):
            while content := server.recv(65536):
                self.received += len(content)
                client.sendall(content)
            client.shutdown(socket.SHUT_RDWR)
