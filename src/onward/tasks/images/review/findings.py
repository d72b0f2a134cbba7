"""A review from start to end: the images of every split, and the tables and the page."""

import logging
from collections import defaultdict
from typing import Any

from PIL import Image

from onward.config.tree import Tree
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.text import some
from onward.task import Context, Findings
from onward.tasks.images.config import ImageConfig
from onward.tasks.images.data.corrections import NO_LABEL
from onward.tasks.images.data.duplicates import with_originals
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.manifest import SplitManifest
from onward.tasks.images.data.preparing import DataStats, decoded
from onward.tasks.images.preprocessing import Preprocessing
from onward.tasks.images.report.sections import small
from onward.tasks.images.review.features import fair_network, features_of
from onward.tasks.images.review.suspects import FEWEST, outliers, suspects, too_rare, twins

log = logging.getLogger(__name__)
MOST_SUSPECTS, MOST_OUTLIERS, MOST_GROUPS, MOST_COPIES = 300, 60, 40, 6  # on the page


def review(
    config: ImageConfig, context: Context, stats: DataStats, checkpoint: Checkpoint
) -> Findings:
    preprocessing = Preprocessing.from_dict(checkpoint.task["preprocessing"])
    listing, cache = decoded(config.data, stats, preprocessing)
    images, problem = with_originals(listing, cache).images, listing.problem
    labels, originals = [p.label for p in images], [p.original or p.digest for p in images]
    manifest = SplitManifest.read(context.origin)
    network, notes = fair_network(config, checkpoint, manifest, images)
    if rare := too_rare([labels[group[0]] for group in twins(labels, originals)], problem):
        notes.append(
            f"Classes of under {FEWEST} distinct images are not judged: {some(sorted(rare))}."
        )
    if earlier := config.data.correction_tables:
        both = ",".join([*earlier, "NEW_FILE"])
        notes.append(f"These labels are corrected already. Keep that: data.corrections=[{both}]")
    elif Tree(checkpoint.settings).get("data.corrections") and manifest.is_mostly_in(images):
        notes.append("The run's data.corrections are left out. Type them again beside data.root.")
    for note in notes:
        log.warning("%s", note)
    splits = {p.digest: p.split for p in manifest.images}

    def split(image: ImageRecord) -> str:
        return image.split or splits.get(image.digest) or ""

    features = features_of(config, network, cache, [p._replace(split=split(p)) for p in images])
    wrong, far = suspects(features, labels, originals, problem), outliers(features, originals)
    groups = _duplicates(images, originals)

    def cell(label: str) -> str | float:
        return float(label) if problem == "regression" else label or NO_LABEL

    def row(image: ImageRecord) -> list[Any]:
        return [listing.store.describe(image.name), cell(image.label)]

    def card(image: ImageRecord, **more: Any) -> dict[str, Any]:
        about = {"path": row(image)[0], "label": image.label, "split": split(image)}
        return about | more | {"image": small(Image.fromarray(cache[image.slot]))}

    tables = {
        "suspects": [["path", "label", "suggested", "score"]]
        + [[*row(images[s.place]), cell(s.suggested), round(s.score, 2)] for s in wrong],
        "outliers": [["path", "label", "distance"]]
        + [[*row(images[place]), round(distance, 4)] for place, distance in far],
        "duplicates": [["path", "label", "split", "copy_set"]]
        + [[*row(p), split(p), number] for number, group in enumerate(groups, 1) for p in group],
    }
    counts = {"suspects": len(wrong), "outliers": len(far), "duplicates": len(groups)}
    page = {
        "template": "tasks/images/review/review.html",
        "name": f"Review of {config.data.root or 'the data'}",
        "total": len(images),
        "counts": counts,
        "notes": notes,
        "suspects": [card(images[s.place], **s._asdict()) for s in wrong[:MOST_SUSPECTS]],
        "outliers": [card(images[place], distance=d) for place, d in far[:MOST_OUTLIERS]],
        "duplicates": [
            (len(group), list(map(card, group[:MOST_COPIES]))) for group in groups[:MOST_GROUPS]
        ],
    }
    summary = (
        f"Reviewed {len(images)} images. Suspect labels: {len(wrong)}. Outliers: {len(far)}. "
        f"Sets of duplicates: {len(groups)}.\nTo correct a label, edit `label` "
        "in suspects.csv; a blank drops the image. Then train with that file as data.corrections."
    )
    return Findings(page, tables, summary)


def _duplicates(images: list[ImageRecord], originals: list[int]) -> list[list[ImageRecord]]:
    """Those whose labels disagree come first."""
    copies = defaultdict(list)
    for image, original in zip(images, originals, strict=True):
        copies[original].append(image)
    groups = [group for group in copies.values() if len(group) > 1]
    return sorted(groups, key=lambda group: len({image.label for image in group}) == 1)
