import pytest
import torch
from torch import nn

import onward as package
from onward.tasks.images.model import cpu_kernels
from onward.tasks.images.model.encoding import Encoder
from tests.runs import assert_same_runs, summary
from tests.tasks.images.model.hugging_face import DINOV2, new_task, save_model

pytestmark = pytest.mark.skipif(not cpu_kernels.has_int8_kernels("cpu"), reason="needs x86")
INT8 = "finetune.cache_precision=int8"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, DINOV2 | {"num_hidden_layers": 4})
    return f"model.name={folder}"


@pytest.mark.parametrize("bias", [True, False])
def test_an_8_bit_layer_is_close_to_the_float_one_for_tokens_of_any_scale(bias):
    torch.manual_seed(0)
    layer = nn.Linear(96, 40, bias)
    tokens = torch.randn(3, 5, 96) * torch.logspace(-2, 3, 5)[:, None] + 0.5
    tokens[0, 0] = 7  # a token with no range at all
    exact, rounded = layer(tokens), cpu_kernels.Int8Linear(layer)(tokens)
    assert 0 < ((rounded - exact).norm(dim=2) / exact.norm(dim=2)).max() < 0.03


def test_the_largest_products_do_not_saturate():
    layer, tokens = nn.Linear(64, 16, bias=False), torch.ones(32, 64)
    nn.init.ones_(layer.weight)
    tokens[:, 0] = 0
    torch.testing.assert_close(cpu_kernels.Int8Linear(layer)(tokens), layer(tokens))


@pytest.mark.parametrize("spread", ["false", "true"])
def test_scored_rows_are_the_networks_own_and_only_training_rows_are_rounded(images, model, spread):
    task = new_task(images, model, INT8, f"model.tap_spread={spread}")
    encoder, network = task.builder.encoder, task.builder.network
    plain = Encoder(network, encoder.prefix, encoder.preprocessing, encoder.chunk)
    batch = [task.splits.image_sets["val"].plain(index) for index in range(4)]
    exact, tokens = plain.encode(batch), []
    last = list(network.blocks().values())[-1].mlp.fc1
    last.register_forward_hook(lambda _, inputs, output: tokens.append(output.shape[1]))
    torch.testing.assert_close(encoder.encode(batch), exact, rtol=1e-4, atol=1e-4)
    assert (tokens[0] == 1) == (spread == "false")
    assert 1e-4 < (encoder.encode(batch, training=True) - exact).norm() / exact.norm() < 0.05
    assert torch.equal(plain.encode(batch), exact)


def test_a_rounded_row_does_not_depend_on_its_batch(images, model):
    task = new_task(images, model, INT8)
    one, *others = map(task.splits.image_sets["train"].plain, range(0, 48, 12))
    rows = [task.builder.encoder.encode([one, other], training=True)[0] for other in others]
    assert all(torch.equal(rows[0], row) for row in rows)


@pytest.mark.slow
def test_the_score_is_that_of_the_model_that_predicts_and_a_review_reuses_the_rows(
    onward, images, model, tmp_path
):
    words = "train", f"data.root={images}", model, INT8, "threads=1", "logger=csv"
    cache = {"ONWARD_CACHE": str(tmp_path / "cache")}
    for name in ("cold", "warm"):
        onward(*words, f"run_dir={name}", env=cache)
    assert_same_runs(tmp_path / "cold", tmp_path / "warm")
    files = sorted((images / "val").rglob("*.png"))
    loaded = package.load(tmp_path / "cold")
    loaded.objective.decision = None  # val/loss is that before calibration
    answers = loaded.predict(files, top_k=3)
    chances = [dict(a.top)[file.parent.name] for a, file in zip(answers, files, strict=True)]
    loss = -torch.tensor(chances).log().mean().item()
    assert summary(tmp_path / "cold")["metrics"]["val/loss"] == pytest.approx(loss, abs=1e-5)
    parts = set(tmp_path.rglob("*.keys"))
    onward("review", "ckpt_path=cold", env=cache)
    assert set(tmp_path.rglob("*.keys")) == parts


def test_a_machine_without_the_kernels_says_so(images, model, monkeypatch, caplog):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert new_task(images, model, INT8).config.finetune.cache_precision == "32-true"
    assert "needs an x86 CPU" in caplog.text


@pytest.mark.parametrize("shape", [(16, 17, 24), (2, 8, 9, 24), (1, 3, 24), (200, 24)])
def test_a_linear_layer_is_the_same_as_a_convolution_and_is_exported_plain(monkeypatch, shape):
    monkeypatch.setattr(cpu_kernels, "onednn_is_quicker", lambda: True)
    layer, tokens = nn.Linear(24, 40), torch.randn(shape, requires_grad=True)

    def outputs_and_slopes():
        outputs = layer(tokens)
        return outputs, torch.autograd.grad(outputs.square().sum(), [tokens, *layer.parameters()])

    plain = outputs_and_slopes()
    cpu_kernels.use_onednn(layer)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(outputs_and_slopes(), plain, rtol=1e-4, atol=1e-3)
    convolves = any("conv" in event.key for event in profile.key_averages())
    assert convolves == (shape in [(16, 17, 24), (2, 8, 9, 24)])
    assert "conv" not in str(torch.export.export(layer, (tokens,)).graph)
    assert "conv" not in str(torch.jit.trace(layer, tokens).inlined_graph)
