"""The values of review.html: its images, and the script with which a reader decides on them."""

import base64
import hashlib
import io
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from onward.engine.console import track
from onward.engine.errors import UserError
from onward.engine.text import as_text
from onward.tasks.images.data.cache import Reader
from onward.tasks.images.data.cells import tidy
from onward.tasks.images.data.corrections import NO_LABEL
from onward.tasks.images.data.decode import UnreadableImage
from onward.tasks.images.data.listing import JOINER, ImageRecord, Listing
from onward.tasks.images.objectives import OBJECTIVES
from onward.tasks.images.review.suspects import Suspect

MOST_SUSPECTS, MOST_OUTLIERS, MOST_GROUPS, MOST_COPIES = 300, 60, 40, 6
IMAGE_BYTES = 18 * 10**6  # of all images together; as base64 they take a third more
LARGEST_SIDE = 1024
LOSSLESS_SIDE = 96  # a smaller image is enlarged so much that JPEG's blocks would show


def gallery(
    listing: Listing,
    reader: Reader,
    suspects: list[tuple[ImageRecord, Suspect]],
    outliers: list[tuple[ImageRecord, float]],
    groups: list[list[ImageRecord]],
) -> dict[str, Any]:
    problem = listing.problem
    cards: list[dict[str, Any]] = []  # in the page's order, by which the script knows them

    def card(image: ImageRecord, **more: Any) -> dict[str, Any]:
        cards.append(image._asdict() | {"path": listing.store.describe(image.name)} | more)
        return cards[-1]

    verdicts = [suspect.verdict(problem) for _, suspect in suspects]
    shown: dict[str, list[Any]] = {"likely": [], "doubtful": []}
    for image, suspect in suspects[:MOST_SUSPECTS]:
        shown[suspect.verdict(problem)].append(card(image, **suspect._asdict()))
    counts = {verdict: verdicts.count(verdict) for verdict in shown}
    shown["outliers"] = [card(image, distance=far) for image, far in outliers[:MOST_OUTLIERS]]
    shown["duplicates"] = [(len(g), list(map(card, g[:MOST_COPIES]))) for g in groups[:MOST_GROUPS]]
    encode = partial(_data_url, reader, IMAGE_BYTES // max(len(cards), 1))
    with ThreadPoolExecutor(reader.threads) as pool:
        urls = pool.map(encode, [one["name"] for one in cards])
        for one, url in zip(cards, track(urls, "Making the page", len(cards)), strict=True):
            one["image"] = url
    script = Path(__file__).with_name("review.js").read_text(encoding="utf-8")
    return {
        "template": "tasks/images/review/review.html",
        "total": len(listing.images),
        "counts": counts | {"outliers": len(outliers), "duplicates": len(groups)},
        "shown": shown,
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "script_data": _script_data(listing, cards),
    }


def _script_data(listing: Listing, cards: list[dict[str, Any]]) -> dict[str, Any]:
    """Labels as a table of corrections has them. Paths start at the data: a page may be mailed."""

    def for_table(card: dict[str, Any]) -> dict[str, str]:
        name = card["name"]
        is_read_back = tidy(as_text(name)) == name  # not so with a space in front
        labels = {key: card[key] or NO_LABEL for key in card.keys() & {"label", "suggested"}}
        return {"path": name if is_read_back else f"./{name}"} | labels

    classes_in = OBJECTIVES[listing.problem].classes_in
    contents = sorted((card["name"], card["digest"], card["label"]) for card in cards)
    return {
        "id": hashlib.sha256(ascii(contents).encode()).hexdigest(),
        "problem": listing.problem,
        "classes": sorted({name for image in listing.images for name in classes_in(image.label)}),
        "joiner": JOINER,
        "noLabel": NO_LABEL,
        "items": list(map(for_table, cards)),
    }


def _data_url(reader: Reader, most_bytes: int, name: str) -> str:
    """From the file, as the cache holds only what the model sees."""
    side = min(LARGEST_SIDE, math.isqrt(8 * most_bytes))  # a photo takes a bit a pixel or more
    try:
        image = reader.preprocessing.sensor.decode(reader.store.fetch(name), at_least=side)
    except UnreadableImage as error:
        cause = f"{reader.store.describe(name)} changed during the review: {error.reason}."
        raise UserError(cause, "Run the review again.") from None
    while True:
        image.thumbnail((side, side))
        file, kind = io.BytesIO(), "png" if max(image.size) <= LOSSLESS_SIDE else "jpeg"
        image.save(file, kind, quality=85)
        if file.tell() <= most_bytes:
            return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
        side = round(0.85 * max(image.size))
