"""The manual's sections, whose examples the tests run as they stand."""

import re
from pathlib import Path

PROJECT = Path(__file__).parents[1]
PAGES = [*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")]


def section(page, title):
    """Up to the next heading of its level or a higher one."""
    text = (PROJECT / page).read_text(encoding="utf-8")
    heading = re.search(rf"^(##+) {re.escape(title)}\n", text, re.MULTILINE)
    return re.split(rf"\n#{{2,{len(heading[1])}}} ", text[heading.end() :])[0]


def blocks(text, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", text, re.DOTALL)


def named_files(text, language="python|yaml"):
    return re.findall(rf"`(\S+)`:\n\n```(?:{language})\n(.*?)```", text, re.DOTALL)


def change(diff):
    """The text before a diff, and after it."""
    lines = diff.splitlines(keepends=True)
    return tuple("".join(line[1:] for line in lines if line[0] != left_out) for left_out in "+-")
