import copy

import pytest
import torch

from onward.engine.errors import UserError
from onward.tasks.images.model.freezing import first_epochs, group_rows
from onward.tasks.images.model.layers import checkpoint_blocks, compile_blocks
from tests.tasks.images.model.networks import (
    NAMES,
    changed_keys,
    copy_state,
    make_network,
    make_plan,
    random_images,
)

LAYERS = ["stem", "a.0", "a.1", "a.10", "b.0"]


def changed_by_training(network, plan, epoch):
    optimizer = torch.optim.AdamW(plan.parameter_groups(network), lr=0.01, weight_decay=0.1)
    plan.apply(network, epoch)
    before = copy_state(network)
    for _ in range(2):
        network.eval().train()
        optimizer.zero_grad()
        network(random_images()).square().sum().backward()
        optimizer.step()
    return changed_keys(before, network.state_dict())


@pytest.mark.parametrize(
    ("strategy", "blocks", "expected"),
    [
        ("probe", 1, {}),
        ("partial", 2, {"a.10": 0, "b.0": 0}),
        ("partial", ["a.1", "b"], {"a.1": 0, "b.0": 0}),
        ("gradual", 2, {"b.0": 2, "a.10": 2, "a.1": 5, "a.0": 5, "stem": 8}),
        ("probe_then_full", 1, dict.fromkeys(LAYERS, 2)),
        ("full", 1, dict.fromkeys(LAYERS, 0)),
    ],
)
def test_when_each_layer_starts_to_train(strategy, blocks, expected):
    assert first_epochs(strategy, LAYERS, blocks, probe_epochs=2, every=3) == expected


@pytest.mark.parametrize(
    ("strategy", "blocks", "message"),
    [
        ("partial", 5, "has 4 blocks"),
        ("partial", ["b.1"], "Did you mean b.0"),
        ("gradual", ["a"], "not names"),
    ],
)
def test_impossible_blocks_are_refused(strategy, blocks, message):
    with pytest.raises(UserError, match=message):
        first_epochs(strategy, LAYERS, blocks, 1, 1)


@pytest.mark.parametrize("name", NAMES)
def test_only_the_head_and_the_last_block_change_under_partial(name):
    network = make_network(name)
    keys = list(network.state_dict())
    last = f"backbone.{list(network.blocks())[-1]}."
    first_trained = next(number for number, key in enumerate(keys) if key.startswith(last))
    changed = changed_by_training(network, make_plan(network, "partial"), 0)
    assert {keys[first_trained], "head.weight"} <= changed <= set(keys[first_trained:])


@pytest.mark.parametrize("name", ["timm/test_resnet", "hf/vit"])
def test_only_adapters_and_the_head_change_under_lora(name):
    network = make_network(name)
    plan = make_plan(network, "lora")
    expected = {key for key in network.state_dict() if "lora_" in key or key.startswith("head.")}
    assert changed_by_training(network, plan, 0) == expected


def test_gradual_unfreezes_from_the_last_block():
    network = make_network()
    plan = make_plan(network, "gradual")
    stages = [
        {key.split(".")[2] for key in changed_by_training(network, plan, epoch) if "stages" in key}
        for epoch in range(4)
    ]
    assert stages == [set(), {"2"}, {"1", "2"}, {"0", "1", "2"}]


def test_batchnorm_can_stay_frozen_in_layers_that_train():
    network = make_network()
    changed = changed_by_training(network, make_plan(network, "full", freeze_batchnorm=True), 0)
    assert changed == {key for key in network.state_dict() if "norm" not in key}


def test_rates_fall_by_layer_and_only_matrices_decay():
    network = make_network("timm/test_vit")
    plan = make_plan(network, "full", backbone_lr=0.1, layer_decay=0.5)
    optimizer = torch.optim.AdamW(plan.parameter_groups(network), lr=2.0, weight_decay=0.3)
    plan.scale_rates(optimizer)
    names = {parameter: name for name, parameter in network.named_parameters()}
    found = {
        names[parameter]: (group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    assert found.keys() == set(names.values())
    assert found["head.weight"] == (2.0, 0.3)
    assert found["head.bias"] == (2.0, 0.0)
    assert found["backbone.blocks.5.mlp.fc1.weight"] == (0.2, 0.3)
    assert found["backbone.blocks.4.norm1.weight"] == (0.1, 0.0)
    assert found["backbone.pos_embed"] == (0.2 / 64, 0.0)


def test_the_table_counts_what_trains():
    network = make_network()
    plan = make_plan(network, "partial", blocks=2, backbone_lr=0.1, layer_decay=0.5)
    plan.apply(network, 0)
    assert group_rows(plan, network, 0, rate=0.01) == [
        ["stages.0", "0", "10,208", "-"],
        ["stages.1 to stages.2", "277,248", "0", "0.0005 to 0.001"],
        ["head", "387", "0", "0.01"],
    ]


def after_a_step(network):
    torch.manual_seed(0)
    network(random_images()).square().sum().backward()
    return network.state_dict(), {name: p.grad for name, p in network.named_parameters()}


@pytest.mark.parametrize("name", ["timm/test_resnet", "hf/dinov2"])
def test_activation_checkpointing_changes_no_key_gradient_or_statistic(name):
    plain, lean = make_network(name), make_network(name)
    checkpoint_blocks(lean.blocks().values())
    lean, runs = copy.deepcopy(lean), []
    first_layer = next(next(iter(lean.blocks().values())).children())
    first_layer.register_forward_pre_hook(lambda *_: runs.append(1))
    torch.testing.assert_close(after_a_step(lean), after_a_step(plain), rtol=0, atol=0)
    assert len(runs) == 2


@pytest.mark.slow
def test_compiled_and_checkpointed_blocks_keep_keys_and_statistics():
    plain, compiled = make_network(), make_network()
    compile_blocks([compiled.blocks()["stages.0"]])
    checkpoint_blocks(compiled.blocks().values())
    torch.testing.assert_close(after_a_step(compiled), after_a_step(plain), rtol=1e-2, atol=1e-3)
