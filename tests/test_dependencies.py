"""pyproject.toml against what the source imports."""

import ast
import graphlib
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [
    line for extra, lines in PROJECT["optional-dependencies"].items() if extra != "dev"
    for line in lines
]  # fmt: skip
OF_AN_EXTRA = ("standalone.py", "quantizing.py", "server.py", "sftp.py")
"""Modules that are imported only once their extra is known to be there."""


def requirements(lines):
    return {canonicalize_name(r.name): r.specifier for r in map(Requirement, lines)}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "import_extra":
            yield from (name.value for name in node.args[:1] if isinstance(name, ast.Constant))


def test_every_imported_package_is_declared():
    """One that a module imports at its top cannot be left to an extra."""
    providers = packages_distributions()
    always = set(requirements(PROJECT["dependencies"]))
    anywhere = always | set(requirements(EXTRAS))
    undeclared = []
    for path in (ROOT / "src").rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        at_top = anywhere if path.name in OF_AN_EXTRA else always
        for nodes, declared in ((tree.body, at_top), (ast.walk(tree), anywhere)):
            packages = {name.partition(".")[0] for name in imports(nodes)}
            for package in packages - sys.stdlib_module_names - {"onward"}:
                if declared.isdisjoint(map(canonicalize_name, providers.get(package, [package]))):
                    undeclared.append(f"{package} in {path.relative_to(ROOT)}")
    assert not undeclared


def test_every_range_has_a_lower_bound_and_holds_the_tested_version():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = requirements(line for line in lines if line and not line.startswith("#"))
    for name, versions in requirements(PROJECT["dependencies"] + EXTRAS).items():
        assert any(bound.operator == ">=" for bound in versions), name
        assert all(pin.version in versions for pin in pins[name]), name


def test_no_modules_import_each_other_in_a_circle():
    """`make lint` checks the packages, and this the modules within each."""
    needs = {}
    for path in (ROOT / "src").glob("onward/*/**/*.py"):
        nodes = [*ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
        froms = [node for node in nodes if isinstance(node, ast.ImportFrom)]
        names = {f"{node.module}.{alias.name}" for node in froms for alias in node.names}
        needs[".".join(path.relative_to(ROOT / "src").with_suffix("").parts)] = {
            *imports(nodes),
            *names,
        }
    assert len(needs) > 100
    graphlib.TopologicalSorter(needs).prepare()  # which raises an error that names the circle


@pytest.mark.slow
def test_the_commands_import_no_extra():
    script = """
import pkgutil, sys
sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "starlette", "uvicorn"]))
import onward.commands, onward.tasks
for package in (onward.commands, onward.tasks):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.endswith(("standalone", "onnx_classifier")):
            __import__(module.name)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
