"""Taking the secrets out of a run that was stored with them, before it is continued or mirrored."""

import logging
from typing import Any

from onward.engine.checkpoint import archive
from onward.engine.checkpoint.format import KEY, Checkpoint, DamagedCheckpoint
from onward.engine.checkpoint.snapshot import with_masked_hparams
from onward.engine.checkpoint.store import Store
from onward.engine.files import replacing
from onward.engine.run import Run
from onward.engine.secrets import masked, masked_description, redact

log = logging.getLogger(__name__)


def drop_stored_secrets(run: Run, newest: Checkpoint) -> Checkpoint:
    """The newest checkpoint comes last, so a launch that is killed here leaves this to the next."""
    run.write_settings(run.read_settings() or newest.settings)
    run.update()
    run.report_file.unlink(missing_ok=True)
    run.log_file.write_text(redact(run.log_file.read_text("utf-8", "replace")), "utf-8")
    store = Store(run.checkpoints)
    for path in map(store.path, store.steps()):
        file = path / archive.INDEX_FILE if path.is_dir() else path
        try:
            saved = archive.read_archive(file)
        except DamagedCheckpoint:
            continue
        holder = saved["contents"] if path.is_dir() else saved
        holder.update(_without_secrets(holder))
        with replacing(file) as temporary:
            archive.write_archive(saved, temporary)
    store.repair(newest := Checkpoint(newest.path, _without_secrets(newest.contents)))
    log.warning(
        "%s held secrets, which are now masked there. Change them, if it was ever shared. "
        "A later resume takes them from the command or from your configs.",
        run.folder,
    )
    return newest


def _without_secrets(contents: dict[str, Any]) -> dict[str, Any]:
    ours = contents[KEY] | {"settings": masked(contents[KEY]["settings"])}
    return with_masked_hparams(contents) | {KEY: ours | {"task": masked_description(ours["task"])}}
