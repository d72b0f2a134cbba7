"""Under torchrun: fit every style with a stock Trainer on two processes."""

import os
from pathlib import Path

import torch
from torch.utils.data import DistributedSampler

from tests.conformance.test_styles import STYLES, fit_with_stock_trainer

# A stock Trainer shuffles on several processes, even where the loader says not to.
DistributedSampler.shuffle = property(lambda sampler: False, lambda sampler, value: None)

for number, style in enumerate(STYLES.values()):
    (folder := Path(str(number))).mkdir(exist_ok=True)
    os.environ["SEEN"] = str(folder / "stock")
    strategy = "ddp_find_unused_parameters_true"
    weights, _ = fit_with_stock_trainer(style, folder, devices=2, strategy=strategy)
    if os.environ["RANK"] == "0":
        torch.save(weights, folder / "weights.pt")
