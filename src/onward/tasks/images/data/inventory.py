"""Saying what a folder holds besides the images that are used."""

import logging
import posixpath
from collections import Counter, defaultdict
from pathlib import Path

from onward.engine.text import some
from onward.tasks.images.data import folders, tables
from onward.tasks.images.data.decode import is_image
from onward.tasks.images.data.file_index import split_of
from onward.tasks.images.data.file_names import likely_classes
from onward.tasks.images.data.listing import Files, Listing

log = logging.getLogger(__name__)
OTHER_IMAGES = (".jfif", ".jpe", ".jp2", ".heif", ".ppm", ".pgm", ".pbm", ".pnm", ".tga")
UNREAD = {
    "archives": (".zip .tar .gz .tgz .bz2 .xz .7z .rar", "Unpack the archives."),
    "DICOM files": (".dcm .dicom .ima", "Convert DICOM to 16-bit PNG or TIFF, as with dcm2pnm."),
    "arrays": (".npy .npz .h5 .hdf5 .mat .nii .pkl .tfrecord .arrow", "Save arrays as images."),
    "videos": (".mp4 .avi .mov .mkv", "Save the videos' frames as images."),
    "annotation files": (".json .xml .xls .ods", "Save labels as CSV: a file and a label a row."),
}


def images_among(root: Path, files: list[str]) -> list[str]:
    """By their extensions. Only a file without one is opened."""
    known = {*folders.SUFFIXES, *OTHER_IMAGES}
    return [f for f in files if _suffix(f) in known or (not _suffix(f) and is_image(root / f))]


def advice(root: Path, files: list[str], images: list[str]) -> str:
    """Lines to end a refusal with: what was found, and what to do with it."""
    lines = []
    if classes := likely_classes(images):
        lines.append(
            f"Or take the labels in the file names ({some(classes)}): data.labels_from=names"
        )
    if found := [file for file in files if _suffix(file) in tables.SUFFIXES]:
        lines.append(f"Tables under {root}: {some(found)}.")
    others = set(files) - {*images, *found}
    for kind, (suffixes, fix) in UNREAD.items():
        if unread := sorted(file for file in others if _suffix(file) in suffixes.split()):
            lines.append(f"Found {len(unread)} {kind} ({some(unread, 3)}). {fix}")
            others -= set(unread)
    if counts := Counter(_suffix(file) or "no extension" for file in sorted(others)):
        lines.append(f"Other files: {some(f'{n} {kind}' for kind, n in counts.most_common())}.")
    return "".join(f"\n{line}" for line in lines)


def report_unused(root: Path, images: list[str], masks: set[str], listing: Listing) -> None:
    """One line for each reason that images under `root` are neither used nor skipped."""
    assert isinstance(listing.store, Files)
    prefix = listing.store.root.relative_to(root).as_posix()
    known = {p.name if prefix == "." else f"{prefix}/{p.name}" for p in listing.images}
    unused = defaultdict(list)
    for file in images:
        if file in known or file in listing.reported or str(root / file) in listing.skipped:
            continue
        if file in masks:
            reason = "they are segmentation masks"
        elif split_of(file) == "test":
            reason = "they are test images with no label, so they are not scored"
        elif listing.origin == "class folders":
            reason = "they are not in a train, val or test folder"
        else:
            reason = f"they get no label from {listing.origin}"
        unused[reason].append(file)
    for reason, files in unused.items():
        places = sorted({str(root / file.rpartition("/")[0]) for file in files})
        log.warning("Not using %d images in %s: %s.", len(files), some(places, 3), reason)


def _suffix(file: str) -> str:
    return posixpath.splitext(file)[1].lower()
