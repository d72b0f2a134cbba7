"""Running an ONNX file. It takes NumPy arrays, and imports torch only if it is given tensors."""

import logging
import math
import shutil
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onward.engine.errors import import_extra
from onward.engine.files import writing
from onward.engine.hardware.cores import available_cores
from onward.inference.manifests import data_of

log = logging.getLogger(__name__)
FEATURES = "features"
FEATURES_OUTPUT = b"\x3a\x0c\x62\x0a\x0a\x08features"  # appended to a file, it adds that output
CUDA = "CUDAExecutionProvider"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
FREE_AFTER_RUN = "memory.enable_memory_arena_shrinkage"
FIX_TMPDIR = "Set TMPDIR to a folder that you can write to and that has free space."
MOST_IN_ONE_FILE = 2 * 10**9  # bytes of weights. Protobuf ends at 2 GiB, and the graph needs room
LEAST_OUTSIDE = 256  # numbers. Shape inference reads small tensors, and only in the model's file
PAGE = 4096  # weights that begin at a multiple can be mapped into memory


class OnnxProgram:
    """Stands for `forward`. ONNX knows no nesting, so several outputs come as a flat tuple."""

    def __init__(self, path: Path, device: str = "auto", threads: int | None = None) -> None:
        self.path, self.threads = path.absolute(), threads
        self.runtime: Any = import_extra("onnxruntime", "onnx", "An ONNX export")
        kind, _, index = device.partition(":")
        self.providers: list[Any] = ["CPUExecutionProvider"]
        if kind in ("auto", "cuda") and CUDA in self.runtime.get_available_providers():
            self.providers.insert(0, (CUDA, {"device_id": int(index or 0)}))
        elif kind not in ("auto", "cpu"):
            log.warning("This build of onnxruntime runs on the CPU only.")
        self.session = self._start(self.path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self.session, args, kwargs)

    @property
    def is_on_gpu(self) -> bool:
        return CUDA in self.session.get_providers()

    def with_features(self, batch: Any) -> Any:
        """The output, and what the head read."""
        return _run(self._session_with_features, (batch,), {})

    @cached_property
    def _session_with_features(self) -> Any:
        """The file itself keeps its one output."""
        onnx: Any = import_extra("onnx", "onnx", "Reading an ONNX export's features")
        model = onnx.load(self.path, load_external_data=False)
        model.graph.output.append(onnx.ValueInfoProto(name=head_of(model.graph).input[0]))
        return self._start(model.SerializeToString())

    def _start(self, model: Path | bytes) -> Any:
        return self.runtime.InferenceSession(model, self._options(), self.providers)

    def _options(self) -> Any:
        options = self.runtime.SessionOptions()
        options.intra_op_num_threads = self.threads or usual_threads()
        options.add_session_config_entry(DATA_FOLDER, str(self.path.parent))
        return options


class LeanProgram(OnnxProgram):
    """For a server: it holds the weights once, and little beside them."""

    def __init__(self, path: Path, device: str, threads: int, features: bool) -> None:
        self.gives_features = features and not data_of(path).exists()  # a copy would lose its data
        super().__init__(path, device, threads)
        self.run_options = self.runtime.RunOptions()
        self.run_options.add_run_config_entry(FREE_AFTER_RUN, "cpu:0")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self.session, args, kwargs, self.run_options)

    def with_features(self, batch: Any) -> Any:
        return self(batch) if self.gives_features else super().with_features(batch)

    def _start(self, model: Path | bytes) -> Any:
        if not self.gives_features:
            return super()._start(model)
        # From a file, as a session keeps the bytes that it is given.
        with writing(tempfile.gettempdir(), FIX_TMPDIR), tempfile.TemporaryDirectory() as folder:
            with (copy := shutil.copyfile(self.path, Path(folder, "model.onnx"))).open(
                "ab"
            ) as file:
                file.write(FEATURES_OUTPUT)
            return super()._start(copy)

    def _options(self) -> Any:
        options = super()._options()
        options.enable_mem_pattern = options.enable_mem_reuse = False  # both hold spent buffers
        return options


def usual_threads() -> int:
    """As many as torch is set to use, in a program that has torch."""
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else available_cores()


def is_large(model: Any) -> bool:
    return sum(len(weight.raw_data) for weight in model.graph.initializer) > MOST_IN_ONE_FILE


def save(model: Any, path: Path) -> None:
    """A large model's weights are moved out of it, into a file beside `path`."""
    from onnx.external_data_helper import set_external_data

    (data := data_of(path)).unlink(missing_ok=True)
    if is_large(model):
        with data.open("wb") as file:
            for weight in model.graph.initializer:
                if weight.HasField("raw_data") and math.prod(weight.dims) >= LEAST_OUTSIDE:
                    start = file.seek(PAGE * math.ceil(file.tell() / PAGE))
                    set_external_data(weight, data.name, start, file.write(weight.raw_data))
                    weight.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


def head_of(graph: Any) -> Any:
    """The last linear layer's node."""
    *_, head = (node for node in graph.node if node.op_type in ("Gemm", "MatMul"))
    return head


def name_features(graph: Any) -> None:
    """Give what the head reads a fixed name, by which predict.py asks for it."""
    old = head_of(graph).input[0]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [FEATURES if name == old else name for name in names]
    for value in graph.value_info:
        value.name = FEATURES if value.name == old else value.name


def _run(session: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Any = None) -> Any:
    names = [one.name for one in session.get_inputs()]
    if all(isinstance(value, np.ndarray) for value in (*args, *kwargs.values())):
        outputs = session.run(None, dict(zip(names, args, strict=False)) | kwargs, options)
    else:
        import torch

        from onward.engine.checkpoint.snapshot import tensors_in

        given = dict(zip(names, (tensor for _, tensor in tensors_in(args)), strict=False))
        given |= {name.replace(".", "_"): tensor for name, tensor in tensors_in(kwargs)}
        feed = {name: tensor.cpu().contiguous().numpy() for name, tensor in given.items()}
        outputs = list(map(torch.from_numpy, session.run(None, feed, options)))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
