"""Under torchrun: fit every style on two processes, with a stock Trainer and with Onward's."""

import os
from pathlib import Path
from unittest import mock

import torch
from torch.utils.data import DistributedSampler

from tests.conformance.test_styles import STYLES, fit, fit_unbroken_and_crashed

# A stock Trainer shuffles on several processes, even where the loader says not to.
NEVER = property(lambda sampler: False, lambda sampler, value: None)
STOCK = {"devices": 2, "strategy": "ddp_find_unused_parameters_true", "num_sanity_val_steps": 0}

for number, style in enumerate(STYLES.values()):
    (folder := Path(str(number)).absolute()).mkdir(exist_ok=True)
    with (
        mock.patch.dict(os.environ, SEEN=str(folder / "stock")),
        mock.patch.object(DistributedSampler, "shuffle", NEVER, create=True),
    ):
        weights, _ = fit(style, folder, **STOCK)
    if os.environ["RANK"] == "0":
        torch.save(weights, folder / "weights.pt")
    fit_unbroken_and_crashed(style, folder, devices=2)
