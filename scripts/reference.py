"""Writes the keys in docs/reference.md: their types from the schemas, their meanings from conf/."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from onward.commands.usage import VERBS, Key, keys_in
from onward.config.request import CONF, TASK_CONFS
from onward.config.schema import FIXED, HARMLESS, Section, accepted
from onward.config.settings import CheckpointOptions
from onward.config.tree import is_under
from onward.sweep.options import SlurmSweepOptions
from onward.tasks.images.config import ImageConfig

PAGE = Path(__file__).parents[1] / "docs/reference.md"
MARK = "<!-- `make docs` writes everything below from the schemas and the comments in conf/. -->"
INTRODUCTION = """\
The last column says whether a resume may change a key. **Free** means that the run still ends
with the same bits, and **fixed** that the change is refused. Any other change applies, and a line
says that the bits now differ."""
WHOLE_GROUPS = {
    "data": "data/pictures",
    "model": "model/auto",
    "finetune": "finetune/auto",
    "trainer": "trainer/default",
}
EACH_OPTION = ("optimizer", "scheduler", "callbacks", "logger")


def sections() -> Iterator[tuple[str, list[Key], type[Section]]]:
    yield "train", list(keys_in(CONF / "train.yaml")), ImageConfig
    for group, name in WHOLE_GROUPS.items():
        files = (folder / f"{name}.yaml" for folder in (CONF, *TASK_CONFS))
        yield group, list(keys_in(next(filter(Path.is_file, files)), group)), ImageConfig
    for group in (*EACH_OPTION, "search", "launcher"):
        schema = ImageConfig if group in EACH_OPTION else SlurmSweepOptions
        for file in sorted((CONF / group).glob("*.yaml")):
            yield f"{group}={file.stem}", list(keys_in(file, group)), schema
    for verb in [verb for verb in VERBS if verb != "train"]:
        options = import_module(f"onward.commands.{verb}")
        schema = getattr(options, f"{verb.title()}Options", CheckpointOptions)
        yield f"onward {verb}", list(keys_in(CONF / f"{verb}.yaml")), schema


def table(keys: list[Key], schema: type[Section]) -> str:
    fields = {key: field for key, field, _ in schema.walk()}
    header = ["key", "default", "meaning", "takes", *["resume"] * (schema is ImageConfig)]
    rows = [header, ["---"] * len(header)]
    for name, default, meaning in keys:
        takes = accepted(fields[name]) if name in fields else ""
        is_free, is_fixed = (is_under(name, *schema.marked(mark)) for mark in (HARMLESS, FIXED))
        resume = "fixed" if is_fixed else "free" * is_free
        text = meaning.replace("<", "&lt;").replace("_target_", "`_target_`")
        rows.append([f"`{name}`", f"`{default}`", text, takes, resume][: len(header)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def page() -> str:
    parts = [PAGE.read_text("utf-8").partition(MARK)[0] + MARK, INTRODUCTION]
    for title, keys, schema in sections():
        if explained := [key for key in keys if key.meaning]:
            parts += [f"### `{title}`", table(explained, schema)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
