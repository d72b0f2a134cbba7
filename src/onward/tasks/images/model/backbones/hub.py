"""Which commit of a Hugging Face repository a model is taken from."""

import re
from pathlib import Path

from onward.tasks.images.model.backbones import fetching


def commit_of(repository: str, revision: str | None, *files: str) -> str:
    """What a branch or tag stands for. A cached copy of any of `files` saves asking the hub."""
    import huggingface_hub

    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    with fetching(at(repository, revision), "HF_HOME"):
        for file in (*files, "config.json"):
            path = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
            if isinstance(path, str):
                break
        else:
            path = huggingface_hub.hf_hub_download(repository, file, revision=revision)
    return Path(path).parent.name  # the cache keeps each commit's files in a folder of that name


def at(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name
