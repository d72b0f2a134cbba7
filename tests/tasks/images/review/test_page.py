"""review.html in a real browser, and its table as `data.corrections`."""

import base64
import csv
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

from onward.engine.report.page import write_findings
from onward.tasks.images.data.corrections import corrected
from onward.tasks.images.data.listing import Files, ImageRecord, Listing
from onward.tasks.images.data.reader import Header, Reader
from onward.tasks.images.review import gallery
from onward.tasks.images.review.suspects import Suspect
from tests.tasks.images.data.building import fitting, write
from tests.tasks.images.review.browser import CHROMIUM, chromium

NAMES = ["=1+1.png", 'a, "b".png', "猫/é.png", "</script><b id=injected>.png", " a.png", "a.png"]
CLASSES = ["=sum(1)", 'say "hi", twice', "</script><b id=injected>", "猫", "token=abcdef123456"]
SUSPECT, DOUBTFUL, OUTLIER, COPY, OTHER_COPY, UNTOUCHED = NAMES


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with chromium(tmp_path_factory.mktemp("chromium")) as tab:
        yield tab


def review_of(folder, problem, labels, suggested):
    """A suspect that is an outlier too, a doubtful one, another outlier, and two copies."""
    root = write(folder / "photos", *NAMES, size=(600, 400))
    images = list(map(ImageRecord, NAMES, labels))
    listing = Listing(Files(root), images, problem=problem)
    suspects = [(images[0], Suspect(0, suggested, 9)), (images[1], Suspect(1, suggested, 2))]
    outliers = [(images[2], 0.9), (images[0], 0.8)]
    reader = Reader(listing.store, fitting(), Header(400, 600, grey=False))
    values = gallery.gallery(listing, reader, suspects, outliers, [images[3:5]])
    write_findings(folder / "review.html", "output", {}, name="Review", notes=[], **values)
    return listing, folder / "review.html"


def card(name):
    return f".gallery figure:has(img[alt$={json.dumps(f'/{name}', ensure_ascii=False)}])"


def labels_after(listing, table):
    return {image.name: image.label for image in corrected(listing, [table]).images}


@pytest.mark.slow
def test_clicks_become_corrections_and_outlive_a_reload(tab, tmp_path):
    listing, page = review_of(tmp_path, "multiclass", [*CLASSES, "猫"], CLASSES[2])
    tab.open(page)
    assert tab.run("document.querySelector('#injected')") is None
    assert tab.get("#download", "disabled")
    assert "model's mistake" in tab.get("body", "innerText")
    assert tab.get("#doubtful ~ .gallery img", "alt").endswith(DOUBTFUL)

    tab.click(f"{card(SUSPECT)} [value=accept]")
    assert tab.get("#outliers ~ .gallery figure:last-child output", "value") == f"now {CLASSES[2]}"
    tab.click(f"{card(DOUBTFUL)} img")
    tab.get("#viewer img", "decode()")
    assert tab.get("#viewer img", "naturalWidth") == 600 < tab.get("#viewer img", "clientWidth")
    tab.get("#viewer select", f"value = {json.dumps(CLASSES[0])}")
    tab.click("#viewer form button")
    assert tab.get("#viewer img", "alt").endswith(OUTLIER)  # it has moved on
    assert tab.get("#viewer [value=accept]", "hidden")
    tab.click("#viewer [value=drop]")
    tab.click("#viewer [value=close]")
    tab.click(f"{card(COPY)} [value=drop]")
    tab.click(f"{card(COPY)} [value=undo]")
    assert tab.get("#progress", "innerText") == "3 decided, not downloaded yet"

    assert tab.open(page)
    tab.click(f"{card(COPY)} [value=keep]")
    tab.click(f"{card(OTHER_COPY)} [value=drop]")
    table = tab.download("#download", tmp_path)
    assert labels_after(listing, table) == {
        SUSPECT: CLASSES[2],
        DOUBTFUL: CLASSES[0],
        COPY: CLASSES[3],
        UNTOUCHED: "猫",
    }
    rows = list(csv.reader(table.read_text(encoding="utf-8-sig").splitlines()))
    assert len(rows) == 6 and not any(cell.startswith("=") for row in rows for cell in row)
    assert not tab.open(page)

    tab.run("document.body.appendChild(document.createElement('script')).text = 'window.ran = 1'")
    assert tab.run("window.ran") is None


@pytest.mark.slow
def test_several_labels_are_ticked(tab, tmp_path):
    labels = ["=a;b, c", "=a", "猫", "", "猫", "=a"]
    listing, page = review_of(tmp_path, "multilabel", labels, "")
    tab.open(page)
    tab.click(f"{card(SUSPECT)} [value=accept]")
    tab.click(f"{card(COPY)} [value=keep]")
    tab.click(f"{card(DOUBTFUL)} img")
    for selector in ("[value='b, c']", "button", "[value='猫']", "button"):
        tab.click(f"#viewer form {selector}")
    tab.click("#viewer [value=close]")
    after = labels_after(listing, tab.download("#download", tmp_path))
    assert [after[name] for name in NAMES] == ["", "=a;b, c", "", "", "猫", "=a"]


@pytest.mark.slow
def test_a_number_is_typed(tab, tmp_path):
    listing, page = review_of(tmp_path, "regression", [f"{n}.0" for n in range(6)], "1.5e-07")
    tab.open(page)
    tab.click(f"{card(SUSPECT)} img")
    tab.click("#viewer [value=accept]")
    tab.get("#viewer input", "value = ''")
    tab.click("#viewer form button")  # a blank is refused, or it would drop the image
    tab.get("#viewer input", "focus()")
    tab.call("Input.insertText", text="-2.125")
    tab.click("#viewer form button")
    tab.click("#viewer [value=close]")
    after = labels_after(listing, tab.download("#download", tmp_path))
    assert [after[name] for name in NAMES[:3]] == ["1.5e-07", "-2.125", "2.0"]


@pytest.mark.slow
def test_images_shrink_to_bound_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "IMAGE_BYTES", 100_000)
    noise = np.random.default_rng(0).integers(0, 256, (400, 600, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.bmp")
    listing = Listing(Files(tmp_path), [image := ImageRecord("noise.bmp", "a")])
    reader = Reader(listing.store, fitting(), Header(400, 600, grey=False))
    cards = gallery.gallery(listing, reader, [], [(image, 1)] * 3, [])["shown"]["outliers"]
    files = [base64.b64decode(re.sub(".*,", "", one["image"])) for one in cards]
    assert sum(map(len, files)) <= 100_000
    assert Image.open(io.BytesIO(files[0])).width > 240
