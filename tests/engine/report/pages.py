"""A run folder made without training, and a way to read its report."""

import json
import math
from html.parser import HTMLParser


def write_run(folder, steps=100, **summary):
    folder.mkdir(exist_ok=True)
    rows = ["step,epoch,train/loss,lr,grad_norm,loss_scale,val/loss,val/acc,val/recall/cat"]
    for step in range(1, steps + 1):
        validated = f"{2 / step + 0.1},{1 - 2 / step},0.5" if step % 20 == 0 else ",,"
        rate = 1e-3 * math.sin(math.pi * step / (steps + 1))
        rows.append(f"{step},0,{2 / step},{rate},{1 + step % 7},65536,{validated}")
    (folder / "metrics.csv").write_text("\n".join(rows) + "\n")
    (folder / "config.yaml").write_text("seed: 7\ntrainer: {}\ndata:\n  root: <photos>\n")
    usual = {"status": "finished", "global_step": steps, "environment": {"torch": "2.99"}}
    (folder / "summary.json").write_text(json.dumps(usual | summary))
    return folder


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.words).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.words.append(data)

    def find(self, tag, css_class=None):
        found = [attributes for name, attributes in self.tags if name == tag]
        return [a for a in found if css_class is None or css_class in a.get("class", "").split()]
