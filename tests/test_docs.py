"""The manual's links lead somewhere, and its reference of keys is whole and current."""

import re

import pytest

from onward.tasks.images.config import ImageConfig
from scripts import reference
from tests.manual import PAGES


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"\s]+)', prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "Run `make docs`."


def test_every_key_is_explained():
    keys = [key for _, keys, _ in reference.sections() for key in keys]
    assert not [key.name for key in keys if not key.meaning and not key.name.endswith("_target_")]
    ours = {key for key, field, part in ImageConfig.walk() if not part.is_open and "." in key}
    listed = {name for key in keys for name in (key.name, key.name.rpartition(".")[0])}
    assert not {key for key in ours - listed if not key.startswith("data.augment.")}
