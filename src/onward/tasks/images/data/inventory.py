"""What a folder holds besides the images that are used: masks, copies, and other files."""

import logging
import posixpath
import re
from collections import Counter, defaultdict
from contextlib import suppress

from PIL import Image

from onward.engine.text import counted, some
from onward.tasks.images.data import folders, tables
from onward.tasks.images.data.decode import UnreadableImage, is_image, opened
from onward.tasks.images.data.file_index import split_of
from onward.tasks.images.data.listing import UNLABELLED_TEST, Listing, split_named
from onward.tasks.images.data.storage.volume import AnyPath

log = logging.getLogger(__name__)
OTHER_IMAGES = (".jfif", ".jpe", ".jp2", ".heif", ".ppm", ".pgm", ".pbm", ".pnm", ".tga")
IMAGES = (*folders.SUFFIXES, *OTHER_IMAGES)
UNREAD = {
    "archives": (
        ".zip .tar .gz .tgz .bz2 .xz .7z .rar",
        "Unpack them, or name them: data.root=FOLDER/*.tar",
    ),
    "DICOM files": (".dcm .dicom .ima", "Convert DICOM to 16-bit PNG or TIFF, as with dcm2pnm."),
    "arrays": (".npy .npz .h5 .hdf5 .mat .nii .pkl .tfrecord .arrow", "Save arrays as images."),
    "videos": (".mp4 .avi .mov .mkv", "Save the videos' frames as images."),
    "annotation files": (".xml .xls .ods", "Save labels as CSV: a file and a label a row."),
}
WORD = r"(masks?|annotations?|trimaps?|seg|segmentations?|labels?|gt|ground[ _-]?truth)"
IN_PATH = re.compile(rf"(?<![a-z]){WORD}(?![a-z])|segmentation(class|object)", re.IGNORECASE)
ENDING = re.compile(rf"[ ._-]+({WORD}([ ._-]*\d+)?|[a-z]+)$", re.IGNORECASE)
SAMPLED = 8


def images_among(root: AnyPath, files: list[str]) -> list[str]:
    """By their extensions. Only a file without one is opened."""
    return [f for f in files if _suffix(f) in IMAGES or (not _suffix(f) and is_image(root / f))]


def masks(root: AnyPath, images: list[str]) -> list[str]:
    """Those that share a photo's name, and have few colours where it has many.

    In another folder than the photo, a mask must be called one: a class of drawings is not.
    """
    beside, anywhere = defaultdict(list), {}
    for file in images:
        beside[posixpath.splitext(file)[0]].append(file)
        if not IN_PATH.search(file):
            anywhere[_stem(file)] = file
    kinds = defaultdict(list)
    for file in images:
        path = posixpath.splitext(file)[0]
        twins = [*beside[path], *beside.get(ENDING.sub("", path), ())]
        if is_called := bool(IN_PATH.search(file)):
            twins += filter(None, map(anywhere.get, (_stem(file), ENDING.sub("", _stem(file)))))
        if twin := next((other for other in twins if other != file), None):
            kinds[_suffix(file), is_called, twin in beside[path]].append((file, twin))
    found = []
    for pairs in kinds.values():
        sample = pairs[:: max(1, len(pairs) // SAMPLED)]
        votes = sum(_is_flat(root / mask) and not _is_flat(root / photo) for mask, photo in sample)
        found += [mask for mask, _ in pairs] if 2 * votes > len(sample) else []
    return found


def copies(root: AnyPath, images: list[str]) -> list[str]:
    """The images of each folder that only repeats others, as in an archive with its data twice."""
    by_name = defaultdict(list)
    for file in images:
        by_name[posixpath.basename(file)].append(file)
    found: set[str] = set()

    def has_original(file: str, prefix: str) -> bool:
        others = (
            f
            for f in by_name[posixpath.basename(file)]
            if not f.startswith(prefix) and f not in found
        )
        with suppress(OSError):
            own = is_image(root / file) and (root / file).read_bytes()
            return any(is_image(root / f) and (root / f).read_bytes() == own for f in others)
        return False

    inside = folders.Folder(root, "", images).unwrapped().subfolders
    depths = {name: folder.files[0].count("/") for name, folder in inside.items()}
    for name in sorted(inside, key=lambda name: (depths[name], len(name), name), reverse=True):
        files, prefix = inside[name].files, inside[name].prefix
        are_named_twice = all(len(by_name[posixpath.basename(file)]) > 1 for file in files)
        sample = files[:: max(1, len(files) // SAMPLED)]
        if (
            are_named_twice
            and not split_named(name)
            and all(has_original(f, prefix) for f in sample)
        ):
            found.update(files)
    return sorted(found)


UNWANTED = {"they are copies of other folders": copies, "they are segmentation masks": masks}


def advice(root: AnyPath, files: list[str], images: list[str]) -> str:
    """Lines to end a refusal with: what was found, and what to do with it."""
    lines = []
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


def report_unused(root: AnyPath, images: list[str], listing: Listing) -> list[str]:
    """One line for each reason that images are not used. Returns those that only lack a label."""
    used, unused = {image.name for image in listing.images}, defaultdict(list)
    lacking = f"they get no label from {listing.origin}"
    for file in images:
        if file not in used and str(root / file) not in listing.skipped:
            usual = UNLABELLED_TEST if split_of(file) == "test" else lacking
            unused[listing.left_out.get(file, usual)].append(file)
    for reason, files in unused.items():
        places = sorted({str(root / file.rpartition("/")[0]) for file in files})
        log.warning(
            "Not using %s in %s: %s.", counted(len(files), "image"), some(places, 3), reason
        )
    return unused[lacking]


def _is_flat(path: AnyPath) -> bool:
    """Whether a few colours cover nearly all of it."""
    with suppress(UnreadableImage), opened(path) as image:
        small = image.resize((64, 64), Image.Resampling.NEAREST).convert("RGB")
        counts = sorted((count for count, _ in small.getcolors(64 * 64) or []), reverse=True)
        return sum(counts[:8]) > 0.9 * 64 * 64
    return False


def _stem(file: str) -> str:
    return posixpath.splitext(posixpath.basename(file))[0]


def _suffix(file: str) -> str:
    return posixpath.splitext(file)[1].lower()
