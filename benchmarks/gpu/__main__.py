"""Three throughputs beside bare PyTorch loops, a drill of the defaults, then the CUDA tests.

    python -m benchmarks.gpu [key=value ...]

The settings go on top of each Onward command. Each result is printed as it comes, and all ends
within 8 minutes. trainer.accelerator=cpu tries the script itself, on toy sizes.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import timm
import torch

from benchmarks.gpu import commands, loops
from benchmarks.gpu.commands import CLASSES, Failed
from onward.engine.hardware.devices import device_name
from onward.engine.hardware.memory import release_memory

SECONDS, SECONDS_A_ROW, SECONDS_TO_DRILL = 460, 70, 150
DINOV2 = "vit_small_patch14_dinov2"
ROWS = (("resnet50", 224, 128), ("resnet50", 224, 48), (DINOV2, 140, 48))


class Check:
    def __init__(self, folder: Path, typed: list[str], device: str) -> None:
        self.deadline = time.monotonic() + SECONDS
        self.folder, self.typed, self.device, self.failures = folder, typed, device, 0
        count, side = (3072, 256) if device == "cuda" else (20, 64)
        self.images = commands.write_images(folder / "images", count, side)
        self.dinov2 = commands.write_dinov2(folder / "dinov2")

    def left(self, most: float = SECONDS) -> float:
        return min(most, self.deadline - time.monotonic())

    def attempt(self, name: str, work: Callable[[], float | str]) -> float | None:
        try:
            result = work()
        except Exception as error:  # one failure must not cost the other results
            self.failures += 1
            print(f"FAILED {name}: {error}", flush=True)
            return None
        finally:
            release_memory()
        is_rate = isinstance(result, float)
        print(f"{name}: {f'{result:,.0f} images/s' if is_rate else result}", flush=True)
        return result if isinstance(result, float) else None

    def row(self, model: str, size: int, batch: int) -> None:
        if self.device == "cpu":
            size, batch = size // 5, batch // 16
        title, options = (
            f"{model}, {size} px, batch {batch}",
            {"img_size": size} if model == DINOV2 else {},
        )
        network = partial(timm.create_model, model, num_classes=CLASSES, **options)
        settings = (
            [f"model.name={self.dinov2}"]
            if model == DINOV2
            else [f"model.name=timm/{model}", "model.pretrained=false"]
        )
        settings += [
            f"data.root={self.images}",
            f"data.image_size={size}",
            f"data.batch_size={batch}",
        ]
        settings += ["trainer.max_epochs=4", "cuda_graph=true", *self.typed]
        ours = self.attempt(
            f"{title}, Onward",
            lambda: median(
                commands.images_a_second(settings, self.folder, self.left(SECONDS_A_ROW))
            ),
        )
        others = {"plain loop": lambda: loops.plain(network(), size, batch, self.device)}
        if self.device == "cuda":
            others["captured step"] = lambda: loops.captured(network(), size, batch)
        for name, loop in others.items():
            if (theirs := self.attempt(f"{title}, {name}", loop)) and ours:
                print(f"  Onward is {ours / theirs:.2f}x the {name}", flush=True)

    def drill(self) -> str:
        words = ["drill", f"data.root={self.images}", f"model.name={self.dinov2}", *self.typed]
        said = commands.run(words, self.folder, self.left(SECONDS_TO_DRILL))
        return next(line for line in said.splitlines() if "identical" in line)

    def tests(self) -> str:
        words = [sys.executable, "-m", "pytest", "-m", "cuda", "-v", "--tb=no", "-n", "3"]
        with subprocess.Popen(words, start_new_session=True) as process:
            try:
                status = process.wait(max(self.left(), 0))
            except subprocess.TimeoutExpired:
                return "out of time; `make test-cuda` runs them all"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, 9)
        if status:
            raise Failed("see above")
        return "passed"


def main(typed: list[str]) -> int:
    device = "cpu" if "trainer.accelerator=cpu" in typed else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        print("torch sees no CUDA device, so nothing was measured.")
        return 0
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # strict mode needs it before cuBLAS starts
    print(f"{device_name(device)}, torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory(prefix="onward-") as folder:
        check = Check(Path(folder), typed, device)
        for row in ROWS:
            check.row(*row)
        check.attempt("drill of the defaults", check.drill)
        if device == "cuda":
            check.attempt("CUDA tests", check.tests)
    return int(check.failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
