"""Tiny Hugging Face models with random weights, saved as the hub holds them."""

import torch
import transformers

from onward.building import resolved_task
from onward.config.checking import checked
from onward.config.compose import compose
from onward.config.request import Request
from onward.task import Context

TRANSFORMER = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
DINOV2 = TRANSFORMER | {"model_type": "dinov2", "image_size": 32, "patch_size": 8}


def save_model(folder, config=DINOV2, processor=None, seed=0):
    torch.manual_seed(seed)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config)).eval()
    with torch.no_grad():  # some blocks start as the identity, which would hide a wrong one
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        if any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules()):
            # With BatchNorm's starting statistics, nothing of the image reaches the output.
            torch.optim.swa_utils.update_bn([torch.randn(8, 3, 64, 64)], model)
    model.save_pretrained(folder)
    processor = processor or transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained(folder)
    return model


def new_task(images, *words):
    """As `onward train` has it just before the first step."""
    usual = (f"data.root={images}", "data.num_workers=0", "trainer.accelerator=cpu")
    request = Request.parse(["train", *usual, *words])
    return resolved_task(checked(compose(request), request), Context())
