"""Chromium, driven by its DevTools protocol over a pipe: real clicks, dialogs and downloads."""

import itertools
import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


@contextmanager
def chromium(folder):
    flags = [*FLAGS, "--window-size=1280,900", f"--user-data-dir={folder / 'profile'}"]
    # It reads commands from descriptor 3 and answers on 4.
    shell = ["sh", "-c", 'exec "$@" --remote-debugging-pipe 3<&0 4>&1 >/dev/null 2>&1', "sh"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*shell, CHROMIUM, *flags], stdin=pipe, stdout=pipe, bufsize=0
    ) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()


class Tab:
    def __init__(self, process):
        self.process, self.numbers = process, itertools.count(1)
        self.session, self.unread, self.messages = {}, b"", []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Page.enable")

    def send(self, method, **params):
        message = {"id": next(self.numbers), "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        return message["id"]

    def wait(self, is_wanted):
        while not (found := next(filter(is_wanted, self.messages), None)):
            assert select.select([self.process.stdout], [], [], 60)[0], "Chromium is silent"
            more = self.process.stdout.read(1 << 20)
            assert more, "Chromium has ended"
            *whole, self.unread = (self.unread + more).split(b"\0")
            self.messages += map(json.loads, whole)
        self.messages.remove(found)
        return found

    def event(self, *methods):
        return self.wait(lambda message: message.get("method") in methods)

    def call(self, method, **params):
        number = self.send(method, **params)
        answer = self.wait(lambda message: message.get("id") == number)
        assert "result" in answer and "exceptionDetails" not in answer["result"], answer
        return answer["result"]

    def run(self, code):
        options = {"returnByValue": True, "awaitPromise": True}
        return self.call("Runtime.evaluate", expression=code, **options)["result"].get("value")

    def open(self, page):
        """Returns whether the page that was open warned before it was left."""
        self.messages.clear()
        self.send("Page.navigate", url=page.as_uri())
        first = self.event("Page.javascriptDialogOpening", "Page.loadEventFired")
        if has_warned := first["params"].get("type") == "beforeunload":
            self.call("Page.handleJavaScriptDialog", accept=True)
            self.event("Page.loadEventFired")
        return has_warned

    def get(self, selector, attribute):
        return self.run(f"document.querySelector({json.dumps(selector)}).{attribute}")

    def click(self, selector):
        self.get(selector, "scrollIntoView({block: 'center'})")
        box = self.get(selector, "getBoundingClientRect().toJSON()")
        assert box["width"], f"{selector} is hidden"
        at = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **at)

    def download(self, selector, folder):
        self.call("Page.setDownloadBehavior", behavior="allow", downloadPath=str(folder))
        self.click(selector)
        name = self.event("Page.downloadWillBegin")["params"]["suggestedFilename"]
        self.wait(lambda message: message.get("params", {}).get("state") == "completed")
        return folder / name
