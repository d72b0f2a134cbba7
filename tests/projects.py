"""A project that `onward new` has made, and a user's edits to it."""

from onward.new_project import STARTERS, project_files


def make_project(folder, task="images"):
    for name, content in project_files(folder.name, STARTERS[task]).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def edit(file, *pairs):
    """Each pair is some text that the file has once, and what takes its place."""
    text = file.read_text()
    for old, new in pairs:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    file.write_text(text)
