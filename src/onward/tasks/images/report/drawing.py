"""Pictures as data URLs, so that the report is one file."""

import base64
import io
from collections import Counter

from PIL import Image
from torch import Tensor

from onward.tasks.images.report.statistics import Confusions

_THUMBNAIL = 160
_LARGEST_MAP = 500


def thumbnail(pixels: Tensor) -> str:
    picture = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return _data_url(picture, "png" if picture.width <= 64 else "jpeg")


def confusion_map(counts: Confusions, class_count: int) -> str:
    """The whole matrix, a dot for each cell: blue for right answers, red for wrong ones."""
    side = min(class_count, _LARGEST_MAP)
    totals: Counter[int] = Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    picture = Image.new("RGBA", (side, side))
    for (true, predicted), count in reversed(counts.most_common()):  # the larger covers the smaller
        colour = (40, 110, 215) if true == predicted else (220, 50, 50)
        opacity = 90 + 165 * count // totals[true]  # a single mistake must still show
        spot = (predicted * side // class_count, true * side // class_count)
        picture.putpixel(spot, (*colour, opacity))
    return _data_url(picture, "png")


def _data_url(picture: Image.Image, kind: str) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, kind)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
