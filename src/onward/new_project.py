"""The files of a new project. Its code and its configs are copies of those that Onward runs."""

import base64
import hashlib
import io
import re
import tomllib
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from onward.config.request import CONF, PACKAGE, PROGRAM, PROJECT
from onward.engine.errors import UserError
from onward.engine.text import some

CONSTRAINTS = PROJECT / "constraints.txt"
TEMPLATES = {
    "pyproject.toml": "pyproject.toml.in",
    "Makefile": "Makefile.in",
    "README.md": "README.md.in",
    ".gitignore": "gitignore.in",
    "tests/test_training.py": "test_training.py.in",
}


@dataclass(frozen=True)
class Starter:
    modules: dict[str, str]
    """For `model` and `data`, the module of Onward's that is copied."""
    configs: dict[str, str]
    """By its path in the project's conf/, the file in Onward's that is copied."""
    choices: dict[str, str]
    """The options of train.yaml's defaults list that differ from Onward's."""
    data: str
    example: str


STARTERS = {
    "images": Starter(
        {"model": "tasks.images.model.classifier", "data": "tasks.images.data.datamodule"},
        {name: f"tasks/images/{name}" for name in ("data/pictures.yaml", "model/auto.yaml")},
        {},
        "the built-in digits",
        "python src/train.py data.root=photos    # photos/cat/*.jpg, photos/dog/*.jpg, ...",
    ),
    "tabular": Starter(
        {"model": "tasks.tabular.model", "data": "tasks.tabular.data"},
        {
            f"{group}/tabular.yaml": f"{group}/tabular.yaml"
            for group in ("data", "model", "experiment")
        },
        dict.fromkeys(("data", "model", "experiment"), "tabular"),
        "a small generated table",
        "python src/train.py trainer.max_epochs=20",
    ),
}


def project_files(name: str, starter: Starter) -> dict[str, bytes]:
    """By their paths in the project."""
    installed = _distribution()
    wheel = f"onward-{installed.version}-py3-none-any.whl"
    files = {"src/train.py": PROGRAM.read_text("utf-8")}
    for own, module in starter.modules.items():
        files[f"src/{own}.py"] = (PACKAGE / f"{module.replace('.', '/')}.py").read_text("utf-8")
    for path, source in ({"train.yaml": "train.yaml"} | starter.configs).items():
        text = (CONF / source).read_text("utf-8")
        for own, module in starter.modules.items():
            text = text.replace(f"onward.{module}.", f"{own}.")
        files[f"conf/{path}"] = text
    for group, option in starter.choices.items():
        chosen = f"- {group}: {option}"
        files["conf/train.yaml"] = re.sub(rf"- {group}: \w+", chosen, files["conf/train.yaml"])
    extras = [extra for extra in installed.metadata.get_all("Provides-Extra", []) if extra != "dev"]
    blanks = {
        "NAME": _package_name(name),
        "PYTHON": installed.metadata["Requires-Python"],
        "WHEEL": wheel,
        "EXTRAS": "\n".join(f'{e} = ["onward[{e}] @ {{root:uri}}/vendor/{wheel}"]' for e in extras),
        "DATA": starter.data,
        "EXAMPLE": starter.example,
    }
    for path, template in TEMPLATES.items():
        text = (PACKAGE / "template" / template).read_text("utf-8")
        files[path] = re.sub(r"@([A-Z]+)@", lambda blank: blanks[blank[1]], text)
    vendor = {
        f"vendor/{wheel}": _wheel(installed),
        "vendor/constraints.txt": CONSTRAINTS.read_bytes(),
    }
    return {path: text.encode() for path, text in files.items()} | vendor


def _package_name(folder: str) -> str:
    """One that pip accepts, and cannot take for Onward itself or for one of its libraries."""
    words = re.findall(r"[a-z0-9]+", folder.lower())
    return "-".join(words if words[-1:] == ["project"] else [*words, "project"])


def _distribution() -> metadata.Distribution:
    fix = "In its clone, run `make install`, then `source .venv/bin/activate`."
    try:
        installed = metadata.distribution("onward")
    except metadata.PackageNotFoundError:
        raise UserError("Onward is not installed, so its dependencies are unknown.", fix) from None
    # A clone's code may be newer than its installation, whose dependencies the project would get.
    if (file := PROJECT / "pyproject.toml").is_file():
        needed = tomllib.loads(file.read_text("utf-8"))["project"]["dependencies"]
        if new := _names(needed) - _names(installed.requires or ()):
            raise UserError(f"This clone has new dependencies: {some(sorted(new))}.", fix)
    return installed


def _names(requirements: Iterable[str]) -> set[str]:
    return {re.split(r"[^\w.-]", line)[0].lower() for line in requirements if ";" not in line}


def _wheel(installed: metadata.Distribution) -> bytes:
    """The running Onward, packed again. So the project needs neither its clone nor its URL."""
    info = f"onward-{installed.version}.dist-info"
    contents = {f"onward/{name}": file.read_bytes() for name, file in _package_files()}
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        contents[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    contents[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = ""
    for name, content in contents.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        record += f"{name},sha256={digest},{len(content)}\n"
    contents[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in contents.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # with no date
    return packed.getvalue()


def _package_files() -> Iterator[tuple[str, Path]]:
    """A clone keeps beside the package what a wheel has inside it."""
    for root, files in (
        (PACKAGE, PACKAGE.rglob("*")),
        (PROJECT, [*CONF.rglob("*"), PROGRAM, CONSTRAINTS]),
    ):
        for file in sorted(files):
            name = file.relative_to(root).as_posix()
            if file.is_file() and not re.search(r"(^|/)(\.|__pycache__)", name):
                yield name, file
