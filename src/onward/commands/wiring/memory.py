"""What to do when a micro-batch does not fit."""

from collections.abc import Iterator
from contextlib import contextmanager

from onward.commands.config.settings import Settings
from onward.commands.launch.plan import Plan
from onward.commands.wiring.hardware import world_size
from onward.engine.errors import OnwardError
from onward.engine.hardware.memory import is_out_of_memory

ACCUMULATION = "trainer.accumulate_grad_batches"
OTHER_WAYS = (
    "Try model.activation_checkpointing=true, a smaller data.image_size or model, or "
    "trainer.strategy=fsdp on several devices."
)


def accumulations(settings: Settings) -> list[int]:
    """Every way to cut a rank's share of the batch into equal micro-batches, fewest first."""
    batch = settings.get("data.batch_size")
    share = batch // world_size(settings) if isinstance(batch, int) else 0
    return [count for count in range(1, share + 1) if share % count == 0]


@contextmanager
def advising_on_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        now, counts = plan.settings[ACCUMULATION], accumulations(plan.settings)
        detail = str(error).partition("\n")[0] or type(error).__name__
        cause = f"The {plan.settings['trainer.accelerator']} ran out of memory: {detail}"
        if not (more := [count for count in counts if isinstance(now, int) and count > now]):
            raise OnwardError(cause, OTHER_WAYS) from error
        count = next((count for count in more if count >= 2 * now), more[-1])
        command = plan.command("train", "ckpt_path=last", f"{ACCUMULATION}={count}")
        raise OnwardError(
            cause, f"Continue with the same batch, cut into {count} micro-batches:\n  {command}"
        ) from error
