"""Run folders and reports made without training, and a way to read a page."""

import json
import math
from html.parser import HTMLParser

import numpy as np
import torch

from onward.engine.report.page import write_page
from onward.tasks.images.report.predictions import Predictions
from onward.tasks.images.report.sections import TEMPLATE, picture_sections

AWKWARD_NAMES = [
    '<img src="x" id="injected">',
    "</style><b>&amp;",
    "{{ 7 * 7 }}",
    "w" * 150,
    "גן 猫",
]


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


class Swatches:
    """A picture data set of plain colours."""

    def __init__(self, labels, classes):
        self.labels, self.classes = labels, classes

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.plain(index) // 2, self.labels[index]

    def plain(self, index):
        colour = torch.tensor([index * 37 % 256, index * 91 % 256, 160], dtype=torch.uint8)
        return colour[:, None, None].repeat(1, 16, 16)

    def describe(self, index):
        return f"val/{self.classes[self.labels[index]]}/{index}.png"


def answers_of(label, predicted, confidence):
    return Predictions(np.arange(len(label)), *map(np.array, (label, predicted, confidence)))


def picture_report(folder, class_count):
    classes = [*AWKWARD_NAMES, *(f"class {n}" for n in range(5, class_count))]
    random = np.random.default_rng(0)
    label = np.arange(class_count * 12) % class_count
    confidence = random.uniform(0.3, 1, len(label))
    wrong = random.random(len(label)) > confidence
    predicted = np.where(wrong, (label + random.integers(1, 4, len(label))) % class_count, label)
    pictures = Swatches(label.tolist(), classes)
    sections = picture_sections(
        answers_of(label, predicted, confidence), classes, {"train": pictures, "val": pictures}
    )
    events = [
        {"step": 30, "kind": "unfreeze", "text": AWKWARD_NAMES[0]},
        {"step": 55, "kind": "resume", "text": "from step-00000055.ckpt"},
    ]
    write_run(folder, classes=classes, events=events, metrics={"val/acc": 0.75}, best_step=80)
    return write_page(folder, template=TEMPLATE, step=80, **sections)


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
