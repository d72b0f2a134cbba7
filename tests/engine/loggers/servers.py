"""As much of MLflow's and W&B's servers as their clients need, on loopback, with outages."""

import gzip
import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from onward.engine.loggers.wandb import STEP


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        url, owner = urlsplit(self.path), self.server.owner
        if owner.state == "hanging":
            owner.released.wait()
            return
        fields = json.loads(body) if body.startswith(b"{") else dict(parse_qsl(url.query))
        status, answer = owner.refusal or (200, owner.answer(url.path, fields))
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass


class Server:
    """`become` takes "up", "refusing" or "hanging". `points` are (name, step, value)."""

    def __init__(self):
        self.points, self.refusal, self.http = [], None, None
        self.released = threading.Event()
        self.holder = socket.socket()  # keeps the port ours while nothing listens on it
        self.holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.holder.bind(("127.0.0.1", 0))
        self.url = "http://{}:{}".format(*self.holder.getsockname())
        self.become("up")

    def become(self, state):
        self.state = state
        (self.released.clear if state == "hanging" else self.released.set)()
        if state == "refusing" and self.http:
            self.http.shutdown()
            self.http.server_close()
            self.http = None
        elif state != "refusing" and not self.http:
            kind = type("Http", (ThreadingHTTPServer,), {"allow_reuse_port": True})
            self.http = kind(self.holder.getsockname(), Handler)
            self.http.owner = self
            threading.Thread(target=self.http.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.become("refusing")
        self.holder.close()

    def curve(self, name):
        return [(step, value) for key, step, value in self.points if key == name]


class MlflowServer(Server):
    def __init__(self):
        self.runs, self.status = 0, None
        super().__init__()

    def answer(self, path, fields):
        self.runs += path.endswith("runs/create")
        self.status = fields.get("status", self.status)
        self.points += [(m["key"], int(m["step"]), m["value"]) for m in fields.get("metrics", [])]
        held = [{"key": k, "step": s, "value": v, "timestamp": 1} for k, s, v in self.points]
        info = {"run_id": "1" * 32, "experiment_id": "1", "lifecycle_stage": "active"}
        run = {"info": info, "data": {"metrics": held}}
        return {  # each call reads its own field
            "experiment": {"experiment_id": "1", "name": "onward"},
            "runs": [run] * self.runs,
            "run": run,
            "run_info": info,
            "metrics": [point for point in held if point["key"] == fields.get("metric_key")],
        }


class WandbServer(Server):
    def __init__(self):
        self.rows, self.summary, self.name = [], {}, None
        super().__init__()

    def answer(self, path, fields):
        if path.endswith("file_stream"):
            files = fields.get("files") or {}
            for line in files.get("wandb-history.jsonl", {}).get("content", []):
                self.rows.append(row := json.loads(line))
                self.points += [(name, row[STEP], value) for name, value in row.items()]
                self.summary |= row
            return {"exitcode": None, "limits": {}}
        project = {"id": "1", "name": "onward", "entity": {"id": "1", "name": "us"}}
        if "upsertBucket" in fields.get("query", ""):
            self.name = fields["variables"].get("name") or self.name
        bucket = self.name and {
            "id": "1",
            "name": self.name,
            "project": project,
            "config": "{}",
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": json.dumps(self.summary),
            "historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]),
            "eventsTail": "[]",
            **dict.fromkeys(("logLineCount", "eventsLineCount"), 0),
            "historyLineCount": len(self.rows),
        }
        return {
            "data": {
                "viewer": {"id": "1", "entity": "us", "username": "us"},
                "model": project | {"bucket": bucket},
                "upsertBucket": {"bucket": bucket, "inserted": True},
                "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
            }
        }
