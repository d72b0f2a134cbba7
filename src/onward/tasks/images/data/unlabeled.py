"""`data.unlabeled`: images that a teacher labels for its student."""

import logging
from dataclasses import replace
from pathlib import Path

from onward.engine.errors import UserError, missing_path
from onward.engine.walk import walk_names
from onward.tasks.images.config import ImageDataSettings
from onward.tasks.images.data.cache import ImageCache
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.data.duplicates import look_alikes_of
from onward.tasks.images.data.inventory import images_among
from onward.tasks.images.data.listing import Files, ImageRecord, Listing
from onward.tasks.images.data.selection import readable, with_digests

log = logging.getLogger(__name__)


def unlabeled_images(
    data: ImageDataSettings, splits: ImageSplits, labelled: Listing
) -> tuple[list[ImageRecord], ImageCache]:
    """The folder's images that may be trained on, and their pixels.

    A copy of a validation or test image may not: its score would then be too high.
    """
    if not (root := Path(str(data.unlabeled))).is_dir():
        raise missing_path("data.unlabeled", root)
    names = images_among(root, list(walk_names(root)))
    listing = with_digests(Listing(Files(root), [ImageRecord(n, "", "train") for n in names]))
    if not listing.images:
        raise UserError(f"data.unlabeled={root} holds no images.", "Name another folder.")
    known = splits.image_sets["train"].cache
    reader = replace(known.reader, store=listing.store)
    cache = ImageCache(reader, (image.digest for image in listing.images), known.limit)
    found = readable(listing, cache.fill(listing.images), data.max_skipped)
    selection = splits.selection
    held_out = replace(labelled, images=[p for p in selection.images if p.split != "train"])
    taken = {image.digest for image in selection.images} | look_alikes_of(held_out, found, cache)
    images = list({p.digest: p for p in found.images if p.digest not in taken}.values())
    if not images:
        raise UserError(
            f"Every image in data.unlabeled={root} is in the labelled data too.",
            "Name a folder of other images, or leave data.unlabeled out.",
        )
    left_out = len(found.images) - len(images)
    copies = f" {left_out} more are left out, as copies of other images." * bool(left_out)
    log.info("The teacher labels %d images of %s.%s", len(images), root, copies)
    return images, cache
