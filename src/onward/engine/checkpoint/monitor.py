"""Which logged metric chooses the best checkpoint, and in which direction."""

import re
from collections.abc import Collection
from typing import Literal

LOWER = re.compile(
    r"\w*loss(es)?|err(or)?s?|r?m[as]l?e|s?mape|[wce]er|nll|perplexity|ppl|b?ce|entropy|kld?"
    r"|divergence|fid|kid|lpips|bp[bcd]|ece|brier|distance|l[12]"
)
HIGHER = re.compile(
    r"acc(uracy)?\d*|top\d*|f(1|beta)|auc|auroc|auprc|m?ap\d*|m?iou|jaccard|dice|recall|precision"
    r"|sensitivity|specificity|mcc|kappa|psnr|ssim|s[dn]r|bleu|rouge\w?|ndcg|mrr|r2|corr(coef)?"
    r"|reward|return|score|elbo"
)
VALIDATION_LOSS = re.compile(r"((val|valid|validation|dev|eval)[/_ -]loss|loss[/_ -]val\w*)", re.I)


def direction(name: str) -> Literal["min", "max"] | None:
    """By the first part of the name that tells: what follows may be the name of a class."""
    for part in name.split("/"):
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part)  # for MulticlassAccuracy, and not mIoU
        words = re.findall(r"[a-z]+\d*", f"{part} {spaced}".lower())
        if any(map(LOWER.fullmatch, words)):
            return "min"
        if any(map(HIGHER.fullmatch, words)):
            return "max"
    return None


def choose_monitor(logged: Collection[str]) -> str | None:
    """The validation loss, else the only loss, else the only score, of the first loader."""
    plain = {
        stem: name
        for name in sorted(logged, reverse=True)
        if (stem := name.removesuffix("/dataloader_idx_0")) and "/dataloader_idx_" not in stem
    }
    names = [name for name in plain if name.removesuffix("_epoch") not in plain.keys() - {name}]
    losses = [name for name in names if "loss" in name.lower()]
    if named := sorted(filter(VALIDATION_LOSS.fullmatch, names)):
        return plain[named[0]]
    found = losses or list(filter(direction, names))
    return plain[found[0]] if len(found) == 1 else None
