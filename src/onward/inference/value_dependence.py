"""Refusing a trace in which Python reads a value that comes from the model's input.

A trace records tensor operations only. Whatever Python made of the example's values (a branch, a
count of loops, a number) would be replayed for every input. Shapes and weights may be read freely,
so the input's values are followed from one operation to the next.
"""

import ast
import linecache
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.errors import UserError
from onward.engine.torch_internals import traced_operation

READS_VALUES = {
    *("__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__"),
    "__deepcopy__",
    *("item", "tolist", "numpy", "__array__", "__dlpack__", "equal", "allclose", "is_nonzero"),
}
COPIES_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
READS_SHAPE = {"shape", "size", "numel", "nelement", "__len__"}  # traced, these return tensors
TAKES_NO_VALUES_FROM_OTHERS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
DRAWS = ("rand", "bernoulli", "multinomial", "normal", "uniform_")
SIZED_BY_VALUES = {
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
    *("arange", "zeros", "ones", "nms"),
}
HERE, TORCH = Path(__file__).parent, Path(torch.__file__).parent
LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), HERE.parent)


class ValueDependence(UserError):
    """No trace can stand for this `forward`."""


@contextmanager
def refusing_value_dependence(inputs: list[Tensor], format: str) -> Iterator[None]:
    """Around a call of `torch.jit.trace` with these inputs."""
    reads = _Reads(inputs, allows_checks=format == "torchscript")  # torch.export cannot skip one
    try:
        with reads:
            yield
    finally:  # the read may be why the trace failed
        if line := reads.first:
            raise ValueDependence(
                f"This model cannot be written as {format}: its Python code reads a value that "
                "changes with the input, and a program would keep the example's for every input.\n"
                f"  {line.filename}:{line.lineno}, in {line.name}: {line.line}",
                "Keep that value in a tensor: torch.where(condition, a, b) in place of `if`, and "
                "torch's functions in place of .item(), .tolist() and NumPy. Move a check out of "
                "`forward`. The checkpoint stays valid. "
                "Or use format=safetensors, which runs your code as it is.",
            )


class _Reads(TorchFunctionMode):
    """Follows the inputs' values, and notes the first line at which one leaves torch.

    A TorchDispatchMode could read the operators' tags, but it hides convolutions from the tracer.
    """

    def __init__(self, inputs: list[Tensor], allows_checks: bool) -> None:
        super().__init__()
        self.allows_checks = allows_checks
        self.first: traceback.FrameSummary | None = None
        # Whether a tensor's values change with the input's. By storage, which views share.
        self.values = WeakIdKeyDictionary({_memory(tensor): True for tensor in inputs})
        # Whether its shape changes with those values too, as that of `x[x > 0]` does.
        self.shapes = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if not self.first and self._leaves_torch(name, given):
            self.first = _reading_line(self.allows_checks)
        values, shape = self._values_vary(name, given), self._shape_varies(name, given)
        result = func(*args, **(kwargs or {}))
        for _, tensor in tensors_in(given[0] if name == "__setitem__" else result):
            self.values[_memory(tensor)] = values or self.values.get(_memory(tensor), False)
            if not any(tensor is one for one in given):  # what is changed in place keeps its shape
                self.shapes[tensor] = shape and tensor.ndim > 0
        return result

    def _leaves_torch(self, name: str, given: tuple[Any, ...]) -> bool:
        if name in COPIES_LISTS:
            return self._has_values([one for one in given if not isinstance(one, Tensor)])
        if name == "unbind" and given[1:] in ((), (0,)):  # which a `for` loop calls
            return self._has_shape(given)
        return name in READS_VALUES and self._has_values(given)

    def _values_vary(self, name: str, given: tuple[Any, ...]) -> bool:
        if name.startswith(DRAWS) or self._has_shape(given):
            return True
        if name in READS_SHAPE or name.startswith("new_") or name.endswith("_like"):
            return self._has_values(given[1:])
        return self._has_values(given[:1] if name in TAKES_NO_VALUES_FROM_OTHERS else given)

    def _shape_varies(self, name: str, given: tuple[Any, ...]) -> bool:
        sizing: Any = ()
        if name in SIZED_BY_VALUES or (name == "where" and len(given) == 1):
            sizing = given
        elif name == "__getitem__":
            index = given[1] if isinstance(given[1], tuple) else given[1:]
            sizing = [(part.start, part.stop) for part in index if isinstance(part, slice)]
            sizing += [part for _, part in tensors_in(index) if part.dtype == torch.bool]
        return self._has_shape(given) or self._has_values(sizing)

    def _has_values(self, given: Any) -> bool:
        tensors = [tensor for _, tensor in tensors_in(given)]
        for tensor in tensors:
            if _memory(tensor) not in self.values:
                self.values[_memory(tensor)] = _is_from_a_script(tensor)
        return any(self.values[_memory(tensor)] for tensor in tensors)

    def _has_shape(self, given: Any) -> bool:
        return any(self.shapes.get(tensor) for _, tensor in tensors_in(given))


def _is_from_a_script(tensor: Tensor) -> bool:
    """For a tensor of unseen origin: a constant, or what scripted code made of its arguments."""
    if not torch.jit.is_tracing() or (tensor.requires_grad and tensor.is_leaf):
        return False
    maker = traced_operation(tensor)
    return maker.startswith("prim::Call") or maker.endswith("Unpack")


def _memory(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _reading_line(allows_checks: bool) -> traceback.FrameSummary | None:
    """The user's line, or else a library's. None for a check, on which no answer depends."""
    stack = [line for line in reversed(traceback.extract_stack()) if line.filename != __file__]
    stack = list(takewhile(lambda line: not _is_in(line, HERE), stack))
    if allows_checks and _only_raises(stack[0]):
        return None
    return min(stack, key=lambda line: (_is_in(line, TORCH), _is_in(line, *LIBRARIES)))


def _is_in(line: traceback.FrameSummary, *folders: Path | str) -> bool:
    return any(map(Path(line.filename).is_relative_to, folders))


def _only_raises(line: traceback.FrameSummary) -> bool:
    """Whether it is an `assert`, or the test of `if ...: raise`, as torch.distributions has."""
    try:
        module = ast.parse("".join(linecache.getlines(line.filename)))
    except SyntaxError:  # a notebook's cell
        return False
    for node in ast.walk(module):
        match node:
            case ast.Assert(test=test) | ast.If(test=test, body=[ast.Raise()]):
                if test.lineno <= (line.lineno or 0) <= (test.end_lineno or 0):
                    return True
    return False
