"""Image reports made without training."""

import numpy as np
import torch

from onward.engine.report.page import write_page
from onward.tasks.images.objectives import Multiclass
from onward.tasks.images.report.predictions import Outputs, Predictions
from onward.tasks.images.report.sections import TEMPLATE, augmented, sections_of
from tests.engine.report.pages import write_run

AWKWARD_NAMES = [
    '<img src="x" id="injected">',
    "</style><b>&amp;",
    "{{ 7 * 7 }}",
    "w" * 150,
    "גן 猫",
]


class Swatches:
    """An image data set of plain colours."""

    def __init__(self, labels, classes):
        self.labels, self.classes = labels, classes
        self.label_texts = [classes[label] for label in labels]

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


def image_report(folder, class_count):
    classes = [*AWKWARD_NAMES, *(f"class {n}" for n in range(5, class_count))]
    random = np.random.default_rng(0)
    label = np.arange(class_count * 12) % class_count
    logits = torch.from_numpy(random.normal(0, 1, (len(label), class_count))).float()
    logits[range(len(label)), label] += 3.5
    answers = Outputs("val", list(range(len(label))), logits, torch.from_numpy(label))
    images = Swatches(label.tolist(), classes)
    sections = sections_of(answers, Multiclass(classes), images, None)
    sections |= {"split": "validation", "total": len(label), "augmented": augmented(images)}
    sections["verdict"] = AWKWARD_NAMES
    events = [
        {"step": 30, "kind": "unfreeze", "text": AWKWARD_NAMES[0]},
        {"step": 55, "kind": "resume", "text": "from step-00000055.ckpt"},
    ]
    write_run(folder, classes=classes, events=events, metrics={"val/acc": 0.75}, best_step=80)
    return write_page(folder, template=TEMPLATE, subject="The checkpoint", **sections)
