"""Turning an error from deep inside a library into a cause and a fix."""

import errno
import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from onward.engine.errors import Explained, OnwardError, UserError, write_failure
from onward.engine.hardware.memory import is_out_of_memory

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PACKAGE = Path(__file__).parents[2]
_TASKS = f"{_PACKAGE}/tasks/"
_PASSED_OVER = (*LIBRARIES, f"{_PACKAGE}/", str(_PACKAGE.with_name("train.py")))
FRAME = re.compile(r'File "([^"<]+)", line (\d+)')
# torch passes a loader worker's error on as text, if it cannot make that class from one string.
OURS_FROM_A_WORKER = re.compile(r"onward\.engine\.errors\.(\w+): (.*)\nFix: (.*)", re.DOTALL)


class KnownError(NamedTuple):
    kind: type[OnwardError]
    pattern: str
    """Searched for in `Type: message`. `cause` can quote its named groups."""
    cause: str
    fix: str
    during: str = ""
    """Searched for in the traceback, where the message alone would be ambiguous."""


_bad_input, _failure = partial(KnownError, Explained), partial(KnownError, OnwardError)
TARGET_FIX = (
    "Number the classes from 0, and give the last layer one output for each "
    "(model.num_classes=auto does that, where the task has this setting)."
)
_SIZE_FIX = (
    "End data.transform, or the data set's own, with a resize or a crop to one size; or give "
    "the DataLoader a collate_fn that pads."
)
_DEAD_WORKER = (
    "A loader worker was killed: by the system, for lack of memory, or by a crash in its code.",
    "Lower data.num_workers. With data.num_workers=0 a crash shows its own error.",
)

KNOWN_ERRORS = [
    KnownError(
        UserError,
        r"(?s)^(MisconfigurationException|ValueError|TypeError): (?P<detail>.*)",
        "The Trainer refuses its settings: {detail}",
        "Correct that trainer.* setting.",
        # An unknown argument is refused before __init__ has a frame.
        during=r'pytorch/trainer/trainer\.py", line \d+, in __init__|\bTrainer\.__init__\(\)',
    ),
    _bad_input(
        r"`val_check_interval` \(\d+\) must be less than or equal",
        "trainer.val_check_interval is more steps than an epoch has.",
        "Lower it, or count steps across epochs with trainer.check_val_every_n_epoch=null.",
    ),
    _bad_input(
        r"You requested to check .* Try at least `(?P<key>limit_\w+)=(?P<least>[\d.e-]+)`",
        "trainer.{key} leaves less than one batch: the least is {least}.",
        "Raise it, or give a whole number of batches.",
    ),
    _bad_input(
        r"num_samples should be a positive integer value, but got num_samples=0",
        "The training data set is empty.",
        "Check its path (data.root) and any filter applied to it.",
    ),
    _bad_input(
        r"pic should be PIL \w+ or ndarray\. Got <class 'torch",
        "ToTensor was given a sample that is a tensor already.",
        "Remove ToTensor from data.transform, or from the data set's own transform.",
    ),
    _bad_input(
        r"stack expects each tensor to be equal size, but got (?P<a>\[.*?\]).* and (?P<b>\[.*?\])",
        "The samples of one batch have unequal sizes, {a} and {b}.",
        _SIZE_FIX,
        during="collate",
    ),
    _bad_input(
        r"resize storage that is not resizable|each element in list of batch should be of equal",
        "The samples of one batch have unequal sizes.",
        _SIZE_FIX,
        during="collate",
    ),
    _bad_input(
        r"batch must contain tensors.*found <class '(?P<kind>[\w.]+)'>",
        "A sample holds a {kind}, which cannot be put into a batch.",
        "Make the data set return tensors and numbers; ToTensor converts PIL objects.",
    ),
    _bad_input(
        r"expected input\[.*?\] to have (?P<wanted>\d+) channels, but got (?P<got>\d+) channels",
        "A convolution takes {wanted} channel(s) and was given {got}.",
        "Give inputs channels first, and convert them (in data.transform, Grayscale needs "
        "num_output_channels=3); or change that layer's in_channels.",
    ),
    _bad_input(
        r"tensor a \((?P<a>\d+)\) must match the size of tensor b \((?P<b>\d+)\)",
        "Normalising met {a} channel(s) on one side and {b} on the other.",
        "Give inputs channels first, with one channel for each mean; check data.transform.",
        during=r"in normalize",
    ),
    _bad_input(
        r"mat1 and mat2 shapes cannot be multiplied \(\d+x(?P<got>\d+) and (?P<wanted>\d+)x",
        "A linear layer takes {wanted} features and was given {got}.",
        "Make that layer's size, under model.*, agree with the size of the inputs, under data.*.",
    ),
    _bad_input(
        r"Target (?P<target>-?\d+) is out of bounds",
        "The target {target} is out of range: the model has no output with that number.",
        TARGET_FIX,
    ),
    _bad_input(
        r"Class values must be (smaller|non-negative)|Detected more unique values in `?target",
        "A target is out of range: there is no class with its number.",
        TARGET_FIX,
    ),
    _failure(
        r"device-side assert triggered",
        "A GPU kernel refused its input. Most often a target or an index is out of range.",
        f"debug=plain runs on the CPU, which names the value. {TARGET_FIX}",
    ),
    _failure(
        r"no kernel image is available",
        "This build of torch, or of an extension, has no kernels for this GPU.",
        "Install one that has them: make install TORCH_INDEX=URL, with an index from PyTorch's "
        "install page. Or run on the CPU.",
    ),
    _bad_input(
        r"RuntimeError: (?P<operation>.+?) does not have a deterministic implementation",
        "{operation} has no deterministic form on this device, and strict mode is on.",
        "Use another operation, or go on with trainer.deterministic=warn.",
    ),
    _bad_input(
        r"Attempting to deserialize object on (a )?CUDA device",
        "torch.load was given a file that was saved from a GPU which this machine lacks.",
        'Pass map_location="cpu" to torch.load. model.weights and ckpt_path do so themselves.',
    ),
    _bad_input(
        r"(?P<detail>Expected all tensors to be on the same device.*"
        r"|Tensor on device \S+ is not on the expected device.*"
        r"|Input type \((torch\.(cuda\.|mps\.)?|MPS)(\w+?)(Tensor|Type)\) and weight type "
        r"\((torch\.(cuda\.|mps\.)?|MPS)\4(Tensor|Type)\).*?same)",
        "Two tensors are on different devices ({detail}).",
        "Keep layers in an nn.ModuleList and constants in register_buffer, and make new tensors "
        "with device=self.device. trainer.accelerator=cpu avoids the question.",
    ),
    _bad_input(
        r"(?P<detail>(must|to) have the same dtype.*|expected scalar type \w+ but found \w+"
        r"|Found dtype \w+ but expected \w+|expected target dtype to be .*"
        r"|Input type \(.*\) and \w+ type \(.*\) should be the same)",
        "Two tensors have different dtypes ({detail}).",
        "Have the data set return inputs as float32 (NumPy's default is float64) and class "
        "numbers as int64. If only mixed precision fails, set trainer.precision=32-true.",
    ),
    _failure(
        r"'(?P<wrapper>(Distributed)?DataParallel)' object has no attribute '(?P<name>\w+)'",
        "The model is wrapped in {wrapper}, which hides its attribute `{name}`.",
        "Reach it through the wrapper's `.module`, or trainer.lightning_module. Do not wrap the "
        "model yourself: trainer.devices=N does that.",
    ),
    _bad_input(
        r"(Can't get attribute|No module named|has no attribute|Unsupported global: GLOBAL) "
        r"'?(?P<name>[\w.]+)",
        "A file holds a pickled object that needs `{name}`, which cannot be found or loaded here.",
        "Where that code exists, save the object's state_dict() instead, and load that "
        "(model.weights takes such a file).",
        during=r"torch/serialization\.py|pickle\.loads?\(",
    ),
    _bad_input(
        r"(?s)loading state_dict for \w+:.*(Missing|Unexpected) key\(s\) in state_dict: \"module\.",
        "The weights' keys do not fit the model: on one side they begin with `module.`, which a "
        "parallel wrapper adds.",
        "Strip that prefix before load_state_dict; model.weights does so itself.",
    ),
    _bad_input(
        r"(?s)loading state_dict for (?P<model>\w+):\s*(?P<detail>.{1,600})",
        "The weights do not fit {model}: {detail}",
        "Build the architecture that saved them. model.weights renames keys and replaces a head.",
    ),
    _failure(
        r"DataLoader worker.*Bus error|unable to (write to|allocate shared memory).*torch_",
        "A loader worker ran out of shared memory.",
        "Enlarge /dev/shm (for Docker, --shm-size=8g), or lower data.num_workers.",
    ),
    _failure(r"DataLoader worker \(pid.*(is killed by signal|exited unexpectedly)", *_DEAD_WORKER),
    # It died while it handed a batch over, before torch noticed.
    _failure(r"^(Connection\w+|EOF|FileNotFound)Error", *_DEAD_WORKER, during="rebuild_storage_fd"),
    _failure(
        r"modified by an inplace operation|leaf Variable that requires grad is being used in an in"
        r"|is a view and is being modified inplace",
        "A tensor was changed in place, and the backward pass needs its old value.",
        "Write x = x + y for x += y, and drop inplace=True. With debug=anomaly, run.log shows the "
        "line of the forward pass that made the tensor.",
    ),
    _failure(
        r"does not require grad and does not have a grad_fn",
        "The loss depends on no trainable parameter.",
        "Look for detach(), no_grad(), argmax or .item() on the way to it, and at what is frozen.",
    ),
    _failure(
        r"Function '(?P<operation>\w+)' returned nan values",
        "Anomaly detection found a non-finite gradient in {operation}.",
        "run.log shows the line of the forward pass behind it. Keep that operation's input in "
        "range, with a clamp or a small epsilon.",
    ),
]


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Its frames would keep a failed loader's workers alive, and the exit would wait for them.
        traceback.clear_frames(error.__traceback__)
        if (explained := explain(error)) and explained is not error:
            raise explained from error
        raise


def explain(error: Exception) -> OnwardError | None:
    """None for an error that we do not know, which should keep its traceback."""
    if isinstance(error, OnwardError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return write_failure(error.filename or "to the disk", error)
    text = f"{type(error).__name__}: {error}"
    if ours := OURS_FROM_A_WORKER.search(text):
        return (UserError if ours[1] == "UserError" else OnwardError)(ours[2], ours[3].strip())
    if is_out_of_memory(error):  # `train` has its own advice, with a whole command
        return OnwardError(
            f"Out of memory: {text.splitlines()[0]}{whereabouts(error)}",
            "Raise trainer.accumulate_grad_batches, which computes the same batch in smaller "
            "parts, or choose a smaller model or smaller inputs.",
        )
    whole = "".join(traceback.format_exception(error))
    for known in KNOWN_ERRORS:
        if (found := re.search(known.pattern, text)) and re.search(known.during, whole):
            cause = known.cause.format_map(found.groupdict())
            return known.kind(cause + whereabouts(error), known.fix)
    return None


def whereabouts(error: BaseException) -> str:
    """A line that names the innermost code that is the user's or a task's."""
    frames = FRAME.findall("".join(traceback.format_exception(error, chain=False)))
    own = [at for at in frames if at[0].startswith(_TASKS) or not at[0].startswith(_PASSED_OVER)]
    return f"\nIt happened at {':'.join(own[-1])}." if own else ""
