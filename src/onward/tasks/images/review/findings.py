"""A review from start to end: the images of every split, and the tables and the page."""

import logging
from typing import Any

from onward.config.tree import Tree
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.text import some
from onward.task import Context, Findings
from onward.tasks.images.config import ImageConfig
from onward.tasks.images.data.corrections import NO_LABEL
from onward.tasks.images.data.duplicates import copies
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.manifest import SplitManifest
from onward.tasks.images.data.preparing import DataStats, decoded
from onward.tasks.images.preprocessing import Preprocessing
from onward.tasks.images.review.features import fair_network, features_of
from onward.tasks.images.review.gallery import gallery
from onward.tasks.images.review.suspects import (
    FEWEST,
    outliers,
    require_judgeable,
    suspects,
    too_rare,
    twins,
)

log = logging.getLogger(__name__)


def review(
    config: ImageConfig, context: Context, stats: DataStats, checkpoint: Checkpoint
) -> Findings:
    preprocessing = Preprocessing.from_dict(checkpoint.task["preprocessing"])
    listing, cache = decoded(config.data, stats, preprocessing)
    manifest, problem = SplitManifest.read(context.origin), listing.problem
    splits = {p.digest: p.split for p in manifest.images}
    images = [p._replace(split=p.split or splits.get(p.digest) or "") for p in listing.images]
    # Sets whose labels disagree come first.
    groups = sorted(copies(images, cache), key=lambda group: len({p.label for p in group}) == 1)
    firsts = {image.digest: group[0].digest for group in groups for image in group}
    labels, originals = [p.label for p in images], [firsts.get(p.digest, p.digest) for p in images]
    distinct_labels = [labels[group[0]] for group in twins(labels, originals)]
    require_judgeable(distinct_labels, problem)
    network, notes = fair_network(config, checkpoint, manifest, images)
    if rare := too_rare(distinct_labels, problem):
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
    features = features_of(config, network, cache, images)
    wrong = [(images[s.place], s) for s in suspects(features, labels, originals, problem)]
    far = [(images[place], distance) for place, distance in outliers(features, originals)]

    def cell(label: str) -> str | float:
        return float(label) if problem == "regression" else label or NO_LABEL

    def row(image: ImageRecord) -> list[Any]:
        return [listing.store.describe(image.name), cell(image.label)]

    tables = {
        "suspects": [["path", "label", "suggested", "score", "verdict"]]
        + [[*row(p), cell(s.suggested), round(s.score, 2), s.verdict(problem)] for p, s in wrong],
        "outliers": [["path", "label", "distance"]]
        + [[*row(p), round(distance, 4)] for p, distance in far],
        "duplicates": [["path", "label", "split", "copy_set"]]
        + [[*row(p), p.split, number] for number, group in enumerate(groups, 1) for p in group],
    }
    page = gallery(listing, cache.reader, wrong, far, groups)
    page |= {"name": f"Review of {config.data.root or 'the data'}", "notes": notes}
    summary = (
        "Reviewed {total} images. Suspect labels: {likely} likely, {doubtful} doubtful. "
        "Outliers: {outliers}. Sets of duplicates: {duplicates}.\n"
        "A suspect may be the model's mistake, so look at each. Decide on the page, download its "
        "table, and train with that file as data.corrections."
    )
    return Findings(page, tables, summary.format(total=len(images), **page["counts"]))
