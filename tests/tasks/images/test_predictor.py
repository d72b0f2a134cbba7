"""The image predictor, written in every export format and read back."""

import json
import resource
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import onward
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.errors import OnwardError, UserError
from onward.inference.exporting import export
from onward.inference.formats import FORMATS, Format
from onward.inference.predictor import Predictor
from onward.tasks.images.model.backbones import OWN
from onward.tasks.images.model.network import Network
from onward.tasks.images.model.weights import load_weights
from onward.tasks.images.predictor import Classifier
from onward.tasks.images.preprocessing import Preprocessing
from tests.tasks.images.model.libraries import CLASSES, SIZE, VIT, batch, logits, our_network

PREPROCESSING = Preprocessing(SIZE, 40, "bicubic", (0.4, 0.5, 0.6), (0.2, 0.3, 0.1))


def checkpoint_of(network):
    for parameter in network.parameters():  # so that adapters and the head matter
        parameter.data.add_(torch.randn_like(parameter) * 0.1)
    task = {
        "architecture": network.architecture,
        "classes": CLASSES,
        "preprocessing": PREPROCESSING.to_dict(),
    }
    state = {f"network.{key}": value for key, value in network.state_dict().items()}
    ours = {"task": task, "metrics": {"val/acc": 0.5}, "versions": {}}
    ours["settings"] = {"model": {"_predictor_": f"{Classifier.__module__}.Classifier"}}
    return Checkpoint(None, {"state_dict": state, "global_step": 7, "onward": ours})


SLOW = pytest.mark.slow
CASES = [
    *((format, "timm") for format in ("safetensors", "state_dict", "torchscript", "pt2")),
    pytest.param("onnx", "timm", marks=SLOW),
    pytest.param("torchscript", "torchvision", marks=SLOW),
    *(pytest.param(f, "transformers", marks=SLOW) for f in ("torchscript", "pt2", "onnx")),
]


@pytest.mark.parametrize(("format", "library"), CASES)
def test_an_export_answers_as_its_network_at_any_batch_size(tmp_path, format, library):
    network = our_network(library, taps=1)
    export(checkpoint_of(network), format, tmp_path)
    classifier = onward.load(tmp_path, device="cpu")
    assert isinstance(classifier, Classifier) and isinstance(classifier, Predictor)
    assert (classifier.classes, classifier.preprocessing) == (CLASSES, PREPROCESSING)
    with torch.no_grad():
        for count in (1, 5):
            found = classifier.forward(batch(count))
            assert_close(found, network(batch(count)), atol=1e-4, rtol=1e-4)
    name = FORMATS[format].file_name
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        name,
        f"{name}.json",
        *["predict.py"] * (format == "onnx"),
    ]
    (tmp_path / "plain").touch()
    assert {path.stat().st_mode for path in tmp_path.iterdir()} == {
        (tmp_path / "plain").stat().st_mode
    }
    for place in (tmp_path, Path(torch.__file__).parents[1], Path(onward.__file__).parent):
        assert not any(bytes(place) in unpacked(path) for path in tmp_path.iterdir())


def unpacked(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.cuda
@pytest.mark.parametrize("format", FORMATS)
def test_an_export_runs_on_a_gpu(tmp_path, format):
    export(checkpoint_of(our_network()), format, tmp_path)
    images = torch.randint(256, (3, 3, SIZE, SIZE), dtype=torch.uint8)
    on_gpu, on_cpu = (onward.load(tmp_path, device).logits(images) for device in ("cuda", "cpu"))
    assert_close(on_gpu, on_cpu, atol=0.02, rtol=0.02)


@pytest.mark.slow
def test_lora_is_merged(tmp_path):
    network = our_network("transformers", lora={"rank": 2, "alpha": 4})
    model, _ = export(checkpoint_of(network), "state_dict", tmp_path)
    assert not any("lora" in key for key in torch.load(model))
    assert_close(logits(onward.load(model, "cpu").forward), logits(network), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("format", ["safetensors", "state_dict", "torchscript"])
def test_a_full_disk_is_an_os_error_and_leaves_nothing(tmp_path, format):
    checkpoint, limits = checkpoint_of(our_network()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            export(checkpoint, format, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_view_does_not_bring_its_storage_along(tmp_path):
    checkpoint = checkpoint_of(our_network())
    checkpoint.contents["state_dict"]["network.head.bias"] = torch.zeros(1_000_000)[:3]
    tensors = torch.load(export(checkpoint, "state_dict", tmp_path)[0])
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in tensors.values())


def test_an_export_that_answers_otherwise_is_not_kept(tmp_path, monkeypatch):
    def write_wrongly(network, example, path):
        state = network.state_dict()
        torch.save(state | {"head.bias": state["head.bias"] + 0.1}, path)

    checkpoint = checkpoint_of(our_network())
    export(checkpoint, "state_dict", tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    wrong = Format("model.pth", write_wrongly, FORMATS["state_dict"].read_tensors)
    monkeypatch.setitem(FORMATS, "state_dict", wrong)
    with pytest.raises(OnwardError, match="does not answer as the checkpoint does"):
        export(checkpoint, "state_dict", tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


class Rescaling(nn.Conv2d):
    def forward(self, images):
        return super().forward(images / 255 if images.max() > 100 else images)


class Unfaithful(nn.Conv2d):
    """No made-up image reaches the limit, which its trace lacks."""

    def forward(self, images):
        return super().forward(images if torch.jit.is_tracing() else images.clamp(max=100))


@pytest.mark.parametrize(
    ("kind", "said"),
    [(Rescaling, r"test_predictor.py:\d+.* images.max"), (Unfaithful, "from the run's data")],
)
def test_an_own_backbone_that_a_trace_gets_wrong_is_refused(tmp_path, kind, said):
    target = f"{__name__}.{kind.__name__}"
    config = {"_target_": target, "in_channels": 3, "out_channels": 4, "kernel_size": 1}
    architecture = {"library": OWN, "name": target, "config": config, "image_size": SIZE}
    checkpoint = checkpoint_of(Network(architecture, len(CLASSES)))
    data = SimpleNamespace(batches=lambda: [200 * batch()] * (kind is Unfaithful))
    with pytest.raises(OnwardError, match=said):
        export(checkpoint, "torchscript", tmp_path, [target], data)
    assert not list(tmp_path.iterdir())


def test_a_dinov2_that_resizes_its_positions_is_traced(tmp_path):
    network = our_network("transformers", config=VIT | {"model_type": "dinov2", "image_size": 48})
    model, _ = export(checkpoint_of(network), "torchscript", tmp_path)
    assert_close(logits(onward.load(model, "cpu").forward), logits(network), atol=1e-4, rtol=1e-4)


def test_formats_can_share_a_folder_with_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for format in ("safetensors", "state_dict"):
        export(checkpoint_of(our_network()), format, tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert onward.load(tmp_path / "model.pth").classes == CLASSES
    with pytest.raises(UserError, match="several exports"):
        onward.load(tmp_path)


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda model, about: model.write_bytes(model.read_bytes()[:-1]), "damaged or was changed"),
        (lambda model, about: model.unlink(), "is missing"),
        (lambda model, about: about.unlink(), "classes are unknown"),
        (lambda model, about: about.write_text("{"), "does not describe an export"),
        (lambda model, about: rewrite(about, format_version=2), "format_version 2"),
    ],
)
def test_a_spoilt_export_is_explained(tmp_path, spoil, said):
    model, _ = export(checkpoint_of(our_network()), "safetensors", tmp_path)
    spoil(model, tmp_path / "model.safetensors.json")
    with pytest.raises(UserError, match=said):
        onward.load(model)


def test_an_export_serves_as_starting_weights_unless_it_is_a_program(tmp_path):
    trained, fresh = our_network(), our_network()
    checkpoint = checkpoint_of(trained)
    export(checkpoint, "safetensors", tmp_path / "tensors")
    load_weights(fresh, tmp_path / "tensors", CLASSES)
    assert_close(logits(fresh), logits(trained))
    assert not load_weights(fresh, tmp_path / "tensors", ["ant", "bee", "dog"])
    export(checkpoint, "torchscript", tmp_path / "program")
    with pytest.raises(UserError, match="is a program"):
        load_weights(fresh, tmp_path / "program", CLASSES)
