"""Predicts with the model.onnx beside this file. It needs only onnxruntime, NumPy and Pillow.

    python predict.py photo.jpg more_photos/ --top-k 3 --reject 0.05

From Python: `Model().predict(["photo.jpg"])`. The settings are in model.onnx.json.
"""

import argparse
import base64
import csv
import json
import math
import sys
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

# Appended to the file, these bytes add the tensor "features" to the graph's outputs.
FEATURES_OUTPUT = b"\x3a\x0c\x62\x0a\x0a\x08features"
# A model of more than 2 GB has its weights in model.onnx.data.
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
PADDING = 128
NEIGHBOURS = 3
CONTRAST = 2 / 3  # 0 judges by the distance alone, and 1 only by how it compares with other classes
KERNEL_WIDTH = 1 / 3.5  # of the median distance between two references
PENALTY = 0.1
MEMBERSHIP = 2  # its weight beside the logarithm of the remoteness
ROUNDING = 1e-3  # so the image that sets a threshold is known on every runtime


class Model:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        import onnxruntime  # here, as Onward uses the functions below without it

        about = json.loads(Path(folder, "model.onnx.json").read_bytes())
        self.about = about.get("task", about)
        kept = self.about.get("references")
        self.references = References(**kept) if kept else None
        model = Path(folder, "model.onnx").read_bytes() + (FEATURES_OUTPUT if kept else b"")
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry(DATA_FOLDER, str(Path(folder).absolute()))
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def predict(self, files: list[Any], top_k: int = 1, reject: float = 0) -> list[dict[str, Any]]:
        """`reject` adds `known`. It is the share of familiar images that may be rejected."""
        settings = self.about["preprocessing"]
        pixels = np.stack([fitted(upright_rgb(file, settings), settings) for file in files])
        feed = {self.session.get_inputs()[0].name: normalized(pixels, settings)}
        outputs, *features = self.session.run(None, feed)
        answers = [answer(output, self.about, top_k) for output in outputs]
        if not reject:
            return answers
        if self.references is None:
            raise ValueError("This model has no references, so it cannot reject images.")
        known = self.references.novelty(features[0]) <= self.references.threshold(reject)
        return [one | {"known": bool(k)} for one, k in zip(answers, known, strict=True)]


def upright_rgb(file: Any, settings: dict[str, Any]) -> Image.Image:
    """From a path, an open file, or a (height, width, bands) array of a sensor's values."""
    if isinstance(file, np.ndarray) or str(file).endswith(".npy"):
        return from_values(file if isinstance(file, np.ndarray) else np.load(file), settings)
    with Image.open(file) as stored:
        is_grey = stored.mode.startswith(("I", "F"))  # and has more than 8 bits
        loses_bits = settings.get("levels") and not is_grey and ";16" in str(stored.tile)
        if (
            settings.get("bands")
            and stored.mode in ("RGB", "RGBA", "LA")
            and ";16" not in str(stored.tile)
        ):
            return from_values(np.asarray(ImageOps.exif_transpose(stored)), settings)
        if loses_bits or settings.get("bands"):
            raise ValueError("Pillow cannot read all of its values. Give them as a .npy file.")
        tags = getattr(stored, "tag_v2", {}) if settings.get("levels") else {}
        stored.draft(None, (2 * max(sides(settings["resize"])),) * 2)  # a large JPEG is read faster
        image = ImageOps.exif_transpose(stored)
    if is_grey:
        values, no_data = np.asarray(image), float(tags.get(42113, "nan"))
        values = np.where(values == no_data, np.nan, values) if 42113 in tags else values
        image = from_values(values, settings, is_negative=tags.get(262) == 0)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def from_values(values: np.ndarray, settings: dict[str, Any], is_negative: bool = False) -> Any:
    values = np.atleast_3d(values)
    if settings.get("bands") and values.shape[2] > 1:
        if max(settings["bands"]) > values.shape[2]:
            raise ValueError(f"It has {values.shape[2]} bands that Pillow reads. Give all as .npy.")
        values = values[..., [band - 1 for band in settings["bands"]]]
    if values.dtype != np.uint8:
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
        tops = (1, 255, 65535) if values.dtype.kind == "f" else (65535,)
        usual = next(((0, top) for top in tops if low >= 0 and high <= top), (low, high))
        black, white = settings.get("levels") or usual
        shades = (values.astype(float).clip(black, white) - black) / (white - black or 1)
        values = np.rint(255 * np.nan_to_num(1 - shades if is_negative else shades))
    return Image.fromarray(np.broadcast_to(values, (*values.shape[:2], 3)).astype(np.uint8))


def sides(size: Any) -> tuple[int, int]:
    """The height and the width. One number stands for a square."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def fitted(image: Image.Image, settings: dict[str, Any]) -> np.ndarray:
    """uint8 pixels of the model's size, as validation saw them."""
    height, width = sides(settings["size"])
    method = Image.Resampling[settings["interpolation"].upper()]
    if settings.get("fit") == "squash":
        return np.asarray(image.resize((width, height), method))
    if settings.get("fit") == "pad":
        inner = scaled(
            image, min(Fraction(width, image.width), Fraction(height, image.height)), method
        )
        padded = Image.new("RGB", (width, height), (PADDING,) * 3)
        padded.paste(inner, (round((width - inner.width) / 2), round((height - inner.height) / 2)))
        return np.asarray(padded)
    return np.asarray(central(resized(trimmed(image, settings), settings), width, height))


def trimmed(image: Image.Image, settings: dict[str, Any]) -> Image.Image:
    """A very long strip is cropped first, because enlarging all of it could take gigabytes."""
    short, long = sorted(sides(settings["size"]))
    return central(image, *(min(side, 8 * min(image.size) * long // short) for side in image.size))


def resized(image: Image.Image, settings: dict[str, Any]) -> Image.Image:
    height, width = sides(settings["resize"])
    factor = max(Fraction(width, image.width), Fraction(height, image.height))
    return scaled(image, factor, Image.Resampling[settings["interpolation"].upper()])


def scaled(image: Image.Image, factor: Fraction, method: Image.Resampling) -> Image.Image:
    width, height = (max(1, int(side * factor)) for side in image.size)
    return image.resize((width, height), method)


def central(image: Image.Image, width: int, height: int) -> Image.Image:
    if image.size == (width, height):
        return image
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def normalized(pixels: np.ndarray, settings: dict[str, Any]) -> np.ndarray:
    """From a uint8 batch with its channels last to the model's input."""
    mean, std = np.array([settings["mean"], settings["std"]], np.float32) * 255
    return np.ascontiguousarray(((pixels - mean) / std).transpose(0, 3, 1, 2))


def answer(output: np.ndarray, about: dict[str, Any], top_k: int) -> dict[str, Any]:
    objective, classes = about.get("objective") or {}, about["classes"]
    output = output.astype(float)
    if objective.get("problem") == "regression":
        return {"value": output.item()}
    thresholds = objective.get("thresholds")  # a multi-label model has one for each label
    decision = about.get("decision") or {"temperature": 1, "thresholds": {}}
    chances = probabilities(output / decision["temperature"], bool(thresholds))
    # A class with a promised recall is given from its own threshold on, and not below it.
    promised = {classes.index(name): least for name, least in decision["thresholds"].items()}
    is_found = {index: chances[index] >= least for index, least in promised.items()}
    order = np.argsort(-output, kind="stable").tolist()
    if not thresholds:
        first = max(order, key=lambda index: is_found.get(index, 0.5))
        order.sort(key=first.__ne__)
    top = [(classes[i], chances[i].item()) for i in order[:top_k]]
    if not thresholds:
        return {"label": top[0][0], "confidence": top[0][1], "top": top}
    given = probabilities(output, True) >= thresholds
    given[list(is_found)] = list(is_found.values())
    labels = [classes[i] for i in np.flatnonzero(given)]
    all_right = np.where(given, chances, 1 - chances).prod().item()
    return {"label": ";".join(labels), "confidence": all_right, "top": top, "labels": labels}


def probabilities(logits: np.ndarray, is_multilabel: bool) -> np.ndarray:
    against = np.logaddexp(0, logits) if is_multilabel else np.logaddexp.reduce(logits)
    return np.exp(logits - against)


class References:
    """Training images' features, class by class, and how novel the validation images were."""

    def __init__(self, features: str, counts: list[int], familiar: list[float]) -> None:
        """`features` are int8 rows in base64, `counts` of them for each class in turn."""
        rows = np.frombuffer(base64.b64decode(features), np.int8).reshape(sum(counts), -1)
        self.directions, self.counts, self.familiar = unit(rows), counts, familiar
        self.stored = {"features": features, "counts": counts}

    def calibrated(self, validation: np.ndarray) -> dict[str, Any]:
        """The arguments for these references, with `validation` as the familiar features."""
        # Rounded, as the last digits depend on the number of threads.
        return self.stored | {"familiar": np.sort(self.novelty(validation)).round(5).tolist()}

    def threshold(self, share: float) -> float:
        """The novelty that at most `share` of familiar images exceed (split conformal)."""
        if not 0 < share < 1:
            raise ValueError(f"reject={share} is not a share between 0 and 1.")
        count = len(self.familiar)
        if (place := math.ceil(round((count + 1) * (1 - share), 9))) > count:
            raise ValueError(
                f"reject={share} cannot be calibrated on {count} validation images. The least "
                f"that can is reject={math.ceil(1e4 / (count + 1)) / 1e4}."
            )
        return self.familiar[max(place, 1) - 1] + ROUNDING

    def novelty(self, features: np.ndarray) -> np.ndarray:
        """High if the nearest class is far, the others are no farther, and none surrounds it."""
        own = features[:, -self.directions.shape[1] :]  # the backbone's output follows the taps
        distances = self.distances(unit(own))
        parts = np.split(distances, np.cumsum(self.counts)[:-1], axis=1)
        by_class = np.stack([np.sort(part)[:, :NEIGHBOURS].mean(1) for part in parts])
        nearest = by_class.min(0)
        others = (by_class.sum(0) - nearest) / (len(parts) - 1) if len(parts) > 1 else 1
        width, weights = self.kernel_ridge
        membership = (np.exp(-distances / width) @ weights).max(1)
        return np.log(nearest / others**CONTRAST) - MEMBERSHIP * membership

    def distances(self, directions: np.ndarray) -> np.ndarray:
        return np.maximum(1 - directions @ self.directions.T, 1e-6)

    @cached_property
    def kernel_ridge(self) -> tuple[float, np.ndarray]:
        """It predicts about 1 amid a class, less between two, and 0 far from all."""
        distances = self.distances(self.directions)
        width = max(KERNEL_WIDTH * float(np.quantile(distances, 0.5, method="lower")), 1e-4)
        kernel = np.exp(-distances / width) + PENALTY * np.eye(len(distances))
        return width, np.linalg.solve(kernel, np.eye(len(self.counts)).repeat(self.counts, 0))


def unit(rows: np.ndarray) -> np.ndarray:
    rows = np.nan_to_num(rows).astype(np.float64)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def cell(value: Any) -> str:
    """Text stays text, in a terminal and in a spreadsheet."""
    if not isinstance(value, str):
        return str(value).lower() if isinstance(value, bool) else f"{value:.7g}"
    text = value if value.isprintable() else ascii(value)[1:-1]
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def main() -> int:
    parser = argparse.ArgumentParser(description="Prints a CSV row for each image.")
    parser.add_argument("paths", nargs="+", type=Path, help="images, or folders of them")
    parser.add_argument("--top-k", type=int, default=1, help="how many classes to give")
    parser.add_argument("--reject", type=float, default=0, help="adds the column known")
    options, model = parser.parse_args(), Model()
    try:
        model.predict([np.zeros((1, 1), np.uint8)], max(options.top_k, 1), options.reject)
    except ValueError as error:
        parser.error(str(error))
    found = (sorted(path.rglob("[!.]*")) if path.is_dir() else [path] for path in options.paths)
    rows, named, failed = csv.writer(sys.stdout, lineterminator="\n"), 0, 0
    for file in (file for files in found for file in files if not file.is_dir()):
        try:
            (row,) = model.predict([file], max(options.top_k, 1), options.reject)
        except Exception as error:  # Pillow raises nearly every type on a damaged file
            print(cell(f"{file} cannot be read: {error}"), file=sys.stderr)
            failed += 1
            continue
        ranked, first = row.pop("top", []), 1 if row.pop("labels", None) is not None else 2
        for place, pair in enumerate(ranked[first - 1 :] if len(ranked) > 1 else [], first):
            names = ("top", "probability") if first == 1 else ("label", "confidence")
            row |= {f"{name}_{place}": part for name, part in zip(names, pair, strict=True)}
        if not named:
            rows.writerow(["path", *row])
        rows.writerow(map(cell, [str(file), *row.values()]))
        named += 1
    return 1 if failed or not named else 0


if __name__ == "__main__":
    sys.exit(main())
