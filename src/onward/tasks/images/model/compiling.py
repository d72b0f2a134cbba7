"""What torch.compile needs of a machine. Without it, it fails deep inside the first step."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path


def compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++"))


def compile_obstacle(device: str) -> tuple[str, str] | None:
    """What is missing, and how to get it."""
    if not compiler():
        return "a C++ compiler", "Install one, or name it in CXX."
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).is_file():
        return str(header), "Install Python's headers (python3-dev or python3-devel)."
    if device == "cuda" and not importlib.util.find_spec("triton"):
        return "the package triton", "Install it with pip."
    return None
