import json

import pytest
import torch

from onward.engine.errors import UserError
from onward.tasks.images.model.layers import divide
from onward.tasks.images.model.network import CachedImages, cut_before, restore_network
from tests.tasks.images.model.networks import NAMES, make_network, make_plan, random_images


def restored(network):
    description = {"classes": ["a", "b", "c"], "architecture": network.architecture}
    state = {f"network.{key}": value for key, value in network.state_dict().items()}
    return restore_network(json.loads(json.dumps(description)), state)


@pytest.mark.parametrize("name", NAMES)
def test_a_description_and_the_weights_rebuild_the_network(name):
    network = make_network(name, taps=2).eval()
    assert torch.equal(restored(network)(random_images()), network(random_images()))


@pytest.mark.parametrize("name", ["timm/test_resnet", "hf/dinov2"])
def test_merged_adapters_compute_the_same_under_the_plain_keys(name):
    network = make_network(name).eval()
    plain_keys, before = set(network.state_dict()), network(random_images())
    network.add_lora(rank=2, alpha=6)
    for key, parameter in network.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(parameter, std=0.3)
    adapted, merged = network.eval()(random_images()), restored(network)

    assert not torch.allclose(adapted, before, atol=1e-3)
    torch.testing.assert_close(merged(random_images()), adapted, atol=1e-4, rtol=1e-4)
    assert set(merged.state_dict()) == plain_keys
    assert merged.architecture["lora"] is None


def test_weights_that_do_not_fit_are_explained():
    network = make_network()
    description = {"classes": ["a", "b"], "architecture": network.architecture}
    with pytest.raises(UserError, match=r"(?s)do not fit small_cnn.*head\.weight"):
        restore_network(description, {f"network.{k}": v for k, v in network.state_dict().items()})


@pytest.mark.parametrize(
    ("name", "count", "first", "last"),
    [
        ("small_cnn", 3, "stages.0", "stages.2"),
        ("timm/resnet18", 8, "layer1.0", "layer4.1"),
        ("timm/test_vit", 6, "blocks.0", "blocks.5"),
        ("timm/convnext_atto", 12, "stages.0.blocks.0", "stages.3.blocks.1"),
        ("torchvision/mobilenet_v3_small", 13, "features.0", "features.12"),
        ("hf/resnet", 4, "encoder.stages.0.layers.0", "encoder.stages.1.layers.1"),
    ],
)
def test_blocks_are_found_and_layers_hold_each_parameter_once(name, count, first, last):
    network = make_network(name)
    names = list(network.blocks())
    assert (len(names), names[0], names[-1]) == (count, first, last)
    divided = [id(p) for layer in divide(network.backbone) for p in layer.parameters()]
    assert divided == [id(p) for p in network.backbone.parameters()]


def test_a_spread_is_the_deviation_over_the_image_of_each_tap_and_the_last_block():
    network, outputs = make_network(taps=1, tap_spread=True).eval(), []
    assert network.taps == ["stages.0", "stages.2"]
    network.blocks()["stages.2"].register_forward_hook(lambda *given: outputs.append(given[2]))
    mean, deviation = network.feature_parts(random_images())[1].chunk(2, dim=1)
    torch.testing.assert_close(mean, outputs[0].mean((2, 3)))
    torch.testing.assert_close(deviation, outputs[0].std((2, 3), correction=0), atol=1e-3, rtol=0)
    assert torch.equal(restored(network)(random_images()), network(random_images()))


@pytest.mark.parametrize(
    ("name", "spread"), [*((name, False) for name in NAMES), ("hf/dinov2", True), (NAMES[0], True)]
)
def test_the_halves_of_a_cut_give_the_whole_network_s_logits_and_gradients(name, spread):
    network = make_network(name, taps=2, tap_spread=spread)
    make_plan(network, "partial", freeze_batchnorm=True).apply(network, 0)
    prefix = cut_before(network, list(network.blocks())[-1])
    trained = [p for p in network.parameters() if p.requires_grad]
    results = []
    cached = CachedImages.of(network, prefix, prefix.start(network, random_images(5)), None)
    for inputs in (random_images(5), cached):
        torch.manual_seed(0)
        logits = network(inputs)
        results.append((logits, torch.autograd.grad(logits.square().sum(), trained)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_no_cut_is_made_where_something_goes_around_it():
    network = make_network()
    network.requires_grad_(False)
    assert cut_before(network, "stages.2") is not None
    network.backbone.register_forward_hook(lambda _, args, out: out + args[0][:, :1, 0, 0])
    assert cut_before(network, "stages.2") is None


def test_no_cut_is_made_after_a_layer_that_trains():
    assert cut_before(make_network(), "stages.2") is None
