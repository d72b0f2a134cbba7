"""Made-up photos of parts, of which some have a faint defect, with a table of labels."""

import csv

import numpy as np
from PIL import Image

SMALL = ("model=small_cnn", "data.image_size=8", "logger=csv", "threads=1", "trainer.max_epochs=2")
KINDS = ("cast", "milled")


def write_parts(root, count=400, seed=0, test=0):
    """A quarter has a defect, which reddens it. Cast parts vary more, so they are harder."""
    random, rows = np.random.default_rng(seed), [["file", "label", "kind", "remark"]]
    root.mkdir(parents=True)
    for number in range(count + test):
        has_defect, kind = number % 4 == 0, KINDS[number // 4 % 2]
        colour = np.array([110.0 + 30 * has_defect, 120, 120])
        colour[0] += random.normal(0, 22 if kind == "cast" else 6)
        pixels = (colour + random.normal(0, 10, (16, 16, 3))).clip(0, 255).astype("uint8")
        Image.fromarray(pixels).save(root / f"{number}.png")
        rows.append([f"{number}.png", "defect" if has_defect else "ok", kind, f"=seen {number}"])
    splits = ["split", *["train"] * count, *["test"] * test]
    with (root / "labels.csv").open("w", newline="") as file:
        both = zip(rows, splits, strict=True)
        csv.writer(file).writerows([*row, split] if test else row for row, split in both)
    return root
