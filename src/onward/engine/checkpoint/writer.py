"""Lightning's checkpoint plugin, made durable and moved to the background."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import Strategy

from onward.engine.checkpoint import archive
from onward.engine.checkpoint.encoding import decode_objects, encode_object, trainers_objects
from onward.engine.checkpoint.format import KEY, Checkpoint, DamagedCheckpoint
from onward.engine.checkpoint.snapshot import Snapshots, tensors_in
from onward.engine.errors import OnwardError, write_failure
from onward.engine.files import commit, remove, replacing

MUST_BE_FINITE = ("state_dict", "current_model_state", "optimizer_states")


class DurableWriter(CheckpointIO):
    """Writes beside the target, verifies, syncs, then renames. One write is in flight at most.

    Given `storage_options={"then": f}` it returns as soon as it has a snapshot, and calls `f` in
    the background once the file is safe. Otherwise it returns when the file is safe.
    With `shards` among the options, it completes and commits the folder that the ranks wrote.
    """

    def __init__(
        self, users_io: CheckpointIO | None = None, snapshots: Snapshots | None = None
    ) -> None:
        self.users_io = users_io
        """In a script, it writes and reads the user's own files, which may hold any object."""
        self.verified: Checkpoint | None = None
        """The one that Lightning is about to load."""
        self._snapshots = snapshots or Snapshots()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._in_flight: Future[None] | None = None
        self.infinite_by_design: set[str] = set()
        """Buffers such as attention masks, which the check for non-finite weights passes over."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        self.wait()
        options = storage_options if isinstance(storage_options, dict) else {}
        then, shards = options.get("then"), options.get("shards")
        if self.users_io and not (then or shards):
            ours = Snapshots().take({KEY: checkpoint[KEY]}) if KEY in checkpoint else {}
            self.users_io.save_checkpoint(checkpoint | ours, path, storage_options)
            return
        self._in_flight = self._thread.submit(
            self._write, self._snapshots.take(checkpoint), Path(path), then, shards
        )
        if then is None:
            self.wait()

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        verified, self.verified = self.verified, None
        if verified and verified.path == Path(path):
            contents = verified.contents  # too large to hold twice
            return decode_objects(contents, {}) if self.users_io else contents
        if self.users_io:
            return self.users_io.load_checkpoint(path, *args, **kwargs)
        return archive.read_archive(Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        self.wait()
        if self.users_io:
            self.users_io.remove_checkpoint(path)
        else:
            remove(Path(path))

    def teardown(self) -> None:
        """Finish the last write, whether it succeeds or not."""
        if self._in_flight:
            self._in_flight.exception()

    def wait(self) -> None:
        """Return when the last write is safe, or raise its failure."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            in_flight.result()

    def raise_if_failed(self) -> None:
        if self._in_flight and self._in_flight.done():
            self.wait()

    def _write(
        self,
        contents: dict[str, Any],
        path: Path,
        then: Callable[[], None] | None,
        shards: archive.Shards | None,
    ) -> None:
        self._refuse_non_finite(tensors_in(contents), contents["global_step"])
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if shards:
                self._commit_folder(contents, shards, path)
            else:
                with replacing(path) as temporary:
                    archive.write_archive(contents, temporary)
                    archive.verify_bytes(temporary)
            if then:
                then()
        except (OSError, DamagedCheckpoint) as error:
            raise write_failure(path, error) from error

    def _commit_folder(self, contents: dict[str, Any], shards: archive.Shards, path: Path) -> None:
        try:
            self._refuse_non_finite(shards.read_back(), contents["global_step"])
            index = {"layout": shards.layout, "checksums": archive.file_checksums(shards.folder)}
            archive.write_archive(
                index | {"contents": contents}, shards.folder / archive.INDEX_FILE
            )
            archive.verify_bytes(shards.folder / archive.INDEX_FILE)
            commit(shards.folder, path)
        finally:
            remove(shards.folder)

    def _refuse_non_finite(self, tensors: Iterable[tuple[str, torch.Tensor]], step: int) -> None:
        for where, tensor in tensors:
            part, _, name = where.partition(".")
            checked = part in MUST_BE_FINITE and name not in self.infinite_by_design
            if checked and tensor.is_floating_point() and not tensor.isfinite().all():
                raise OnwardError(
                    f"At step {step}, {name} is not finite, so no checkpoint was written. "
                    "Every earlier one is intact.",
                    "Continue with a lower optimizer.lr, or with trainer.gradient_clip_val=1.",
                )


@contextmanager
def writing_durably(strategy: Strategy) -> Iterator[DurableWriter]:
    before = strategy.checkpoint_io

    def encode(value: Any, where: str) -> Any:
        """A script's `state_dict`s may hold objects, which a stock Trainer would pickle."""
        return encode_object(value, where, trainers_objects(strategy))

    writer = (
        before if isinstance(before, DurableWriter) else DurableWriter(before, Snapshots(encode))
    )
    strategy.checkpoint_io = writer
    try:
        yield writer
    finally:
        strategy.checkpoint_io = before
