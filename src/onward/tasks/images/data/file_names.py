"""Images labelled by their own names, such as beagle_12.jpg."""

import posixpath
import re
from collections import Counter

from onward.engine.errors import UserError
from onward.tasks.images.data.file_index import split_of
from onward.tasks.images.data.labels import with_folder_splits
from onward.tasks.images.data.listing import ImageRecord, Listing, composed

BEFORE_THE_NUMBER = r"^(.*?[^\W\d_].*?)[ ._(-]*\d+\)?$"


def list_file_names(listing: Listing, images: list[str], pattern: str | None = None) -> None:
    """The label is what the one group of `pattern` finds in a name without its extension."""
    root, listing.origin = listing.store.root, "file names"
    for file in images:
        if label := _label(file, pattern):
            listing.images.append(ImageRecord(file, label))
        elif split_of(file) != "test":  # a test set often comes without labels
            listing.skipped[str(root / file)] = "its name holds no label"
    if not listing.images:
        example = f", such as {images[0]}" if images else ""
        raise UserError(
            f"No image under {root} has a label in its name{example}.",
            "Names should be like beagle_12.jpg. For others, give a regular expression whose "
            "group is the label: \"data.name_pattern='^([a-z]+)-'\".",
        )
    listing.images = with_folder_splits(listing.images)


def has_likely_classes(images: list[str]) -> bool:
    """Whether most names have a class, and there are several."""
    counts = Counter(_label(file, None) for file in images if split_of(file) != "test")
    sizes = [count for label, count in counts.items() if label and count > 1]
    return len(sizes) > 1 and 2 * sum(sizes) > counts.total()


def _label(file: str, pattern: str | None) -> str:
    stem = composed(posixpath.splitext(posixpath.basename(file))[0])
    found = re.search(pattern or BEFORE_THE_NUMBER, stem)
    return (found[1] or "") if found else ""
