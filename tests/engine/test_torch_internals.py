"""Each private name that Onward relies on, so that a new torch breaks a test that names it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torchmetrics import MeanMetric
from torchvision.datasets import DTD

import onward
from onward.engine import torch_internals as internals

SOURCE = Path(onward.__file__).parents[1]
PUBLIC = {"_replace", "_make", "_asdict", "_fields", "_exit"}  # of named tuples, and of os


def private_uses(code):
    """Private names that the code reaches for and does not define, and Lightning's loops."""
    nodes = list(ast.walk(ast.parse(code)))
    definitions = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    own = {node.name for node in nodes if isinstance(node, definitions)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name)}
    names = []
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                own.add(node.attr)
            case ast.Attribute():
                names.append(node.attr)
            case ast.Call(
                func=ast.Name(id="getattr" | "setattr" | "hasattr"),
                args=[_, ast.Constant(value=str(name)), *_],
            ):
                names.append(name)
    names = [name for name in names if name not in own]
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            names += ".".join(dotted).split(".")
    private = {name for name in names if name.startswith("_") and not name.endswith("__")}
    return private - PUBLIC | {name for name in names if name.endswith("_loop")} - {
        "take_over_loop",
        "give_back_loop",
        "get_running_loop",  # asyncio's, and public
    }


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_8_bit_product_is_exact():
    assert internals.has_int8_product()
    draws = torch.Generator().manual_seed(0)
    inputs, weight = (torch.randint(*r, (9, 32), generator=draws) for r in ((0, 256), (-63, 64)))
    packed, steps = internals.packed_int8(weight.to(torch.int8)), 2.0 ** torch.arange(9)
    product = internals.int8_product(inputs.to(torch.uint8), packed, steps)
    assert torch.equal(product, inputs @ weight.T * steps)


def test_private_names_are_used_in_one_place_for_each_library():
    uses = {path: private_uses(path.read_text()) for path in SOURCE.rglob("*.py")}
    found = {path.relative_to(SOURCE).as_posix(): names for path, names in uses.items() if names}
    assert found.pop("onward/engine/torch_internals.py")
    assert found.pop("onward/engine/resume/lightning_internals.py")
    found.pop("onward/tasks/images/data/tables.py", None)  # openpyxl's; the task may be removed
    assert found == {}


@pytest.mark.parametrize(
    "code",
    [
        "torch._foreach_add_(a, b)",
        "from torch.nn.modules.batchnorm import _NormBase",
        "import torch._dynamo.config",
        "self.trainer.fit_loop.max_epochs = 3",
        "getattr(trainer, '_results')",
        "print(self._inherited)",
    ],
)
def test_a_private_use_would_be_noticed(code):
    assert private_uses(code)


@pytest.mark.slow
def test_it_imports_no_lightning():
    script = "import sys, onward.engine.torch_internals; assert 'lightning' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


WITHOUT_PRIVATE_NAMES = """
import torch, torch._dynamo, lightning
from torch import nn

def hide(namespace, *names):
    find = type(namespace).__getattr__
    def get(self, name):
        return find(self, "gone" if self is namespace and name in names else name)
    type(namespace).__getattr__ = get
    for name in names:
        vars(namespace).pop(name, None)

del torch._foreach_lerp_, torch._foreach_norm, torch.cpu._is_avx512_bf16_supported
del nn.modules.batchnorm._NormBase
torch.Tensor._is_view = property(lambda self: self.gone)
hide(torch.ops.aten, "_upsample_bicubic2d_aa")
hide(torch.ops.onednn, "qlinear_prepack")

import onward.program
from onward.engine import torch_internals as internals
from onward.engine.hardware import determinism

tensors = [torch.zeros(2), torch.full((3,), -4.0)]
internals.lerp_all(tensors, [torch.ones(2), torch.zeros(3)], 0.25)
assert torch.stack(internals.norms(tensors, 1)).tolist() == [0.5, 9.0]
assert isinstance(nn.BatchNorm2d(1), internals.NormLayer)
assert not isinstance(nn.LayerNorm(1), internals.NormLayer)
assert not internals.is_view(tensors[0])
assert not internals.cpu_has_bfloat16() and not internals.has_int8_product()
assert len(internals.RESAMPLINGS) == 4
internals.ATTENTION_BACKWARDS["CPU"].append("_gone_backward")
determinism.replace_kernels("CPU")
torch._dynamo.config = None
internals.allow_recompilations(12)
"""


@pytest.mark.slow
def test_a_torch_without_the_private_names_still_serves():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], check=True)


def test_norm_layers_are_those_with_running_statistics():
    assert isinstance(internals.NormLayer, type)  # and not the list that stands in for it
    for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.InstanceNorm2d):
        assert issubclass(kind, internals.NormLayer)
    assert not issubclass(nn.LayerNorm, internals.NormLayer)


def test_lists_are_interpolated_in_place_and_measured():
    assert hasattr(torch, "_foreach_lerp_") and hasattr(torch, "_foreach_norm")
    tensors = [torch.zeros(2), torch.full((3,), -4.0)]
    internals.lerp_all(tensors, [torch.ones(2), torch.zeros(3)], 0.25)
    assert [tensor.tolist() for tensor in tensors] == [[0.25] * 2, [-3.0] * 3]
    assert torch.stack(internals.norms(tensors, 1)).tolist() == [0.5, 9.0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_trace_says_what_made_a_tensor():
    kinds = []

    def forward(x):
        kinds.append(internals.traced_operation(y := x.sin()))
        return y

    torch.jit.trace(forward, torch.ones(1), check_trace=False)
    assert kinds == ["aten::sin"]


def test_a_view_is_told_from_a_copy():
    tensor = torch.ones(4)
    assert internals.is_view(tensor[:2]) and not internals.is_view(tensor.clone())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_bfloat16_support_is_what_the_processor_says():
    assert internals.cpu_has_bfloat16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_a_metrics_update_count_can_be_set():
    setattr(metric := MeanMetric(), internals.UPDATE_COUNT, 3)
    assert metric.update_count == 3 and metric.update_called


def test_a_scalers_state_counts_its_steps():
    scaler, weight = torch.amp.GradScaler("cpu"), nn.Parameter(torch.ones(()))
    scaler.scale(weight).backward()
    scaler.step(torch.optim.SGD([weight]))
    scaler.update()
    assert scaler.state_dict()[internals.GROWTH_TRACKER] == 1


def test_torchvision_lists_its_labels(tmp_path):
    (tmp_path / "dtd/dtd/labels").mkdir(parents=True)
    (tmp_path / "dtd/dtd/labels/train1.txt").write_text("b/1.jpg\na/2.jpg\n")
    attributes = vars(DTD(tmp_path))
    assert [attributes[name] for name in internals.LABEL_LISTS if name in attributes] == [[1, 0]]


def test_wrappers_add_the_listed_names():
    layer = nn.Linear(1, 1)
    wrapped = [nn.DataParallel(layer), torch.compile(layer), checkpoint_wrapper(layer)]
    names = {name for wrapper in wrapped for name, _ in wrapper.named_children()}
    assert names | {FSDP_WRAPPED_MODULE} == internals.WRAPPER_NAMES


def test_a_function_is_compiled_again_as_often_as_allowed():
    graphs = []
    with torch._dynamo.config.patch(recompile_limit=8, accumulated_recompile_limit=8):
        internals.allow_recompilations(12)
        function = torch.compile(
            lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
        )
        for size in range(2, 12):
            function(torch.ones(size))
    assert len(graphs) == 10


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_shard_lies_where_the_layout_says(tmp_path):
    tensors = {"a.b": torch.arange(3), "c": torch.ones(2, 2)}
    layout = internals.shard_layout(dcp.save(tensors, checkpoint_id=tmp_path))
    assert layout.keys() == tensors.keys()
    for name, [(row, file, start, length)] in layout.items():
        (tmp_path / "piece").write_bytes((tmp_path / file).read_bytes()[start : start + length])
        assert row == 0 and torch.load(tmp_path / "piece").equal(tensors[name])


def test_a_layers_tensors_hooks_and_changes_are_seen():
    net = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.BatchNorm1d(2))
    assert dict(internals.named_tensors(net)).keys() == net.state_dict().keys()
    assert set(internals.REGISTRIES) <= vars(net).keys()
    weight = net[0].weight
    assert internals.hooks_of(net) == internals.hooks_of(weight) == []
    net.register_forward_hook(print)
    weight.register_hook(torch.neg)
    assert (internals.hooks_of(net), internals.hooks_of(weight)) == ([print], [torch.neg])
    before = internals.version_of(weight)
    assert internals.version_of(weight.detach().zero_()) > before
