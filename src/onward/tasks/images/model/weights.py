"""Starting from a weights file (`model.weights`). This is never a resume."""

import logging
from pathlib import Path

from onward.engine.errors import UserError
from onward.tasks.images.model.network import Network
from onward.tasks.images.model.weights_file import WeightsFile, read_weights
from onward.tasks.images.model.weights_match import Match, match_weights

log = logging.getLogger(__name__)


def load_weights(network: Network, path: str | Path, classes: list[str]) -> bool:
    """Load what fits and say what did not. Returns whether the file's head was kept."""
    file = read_weights(Path(path))
    match = match_weights(network, file, classes)
    if _share_of_backbone(network, match) <= 0.5:
        raise UserError(
            f"{path} does not fit this model's backbone: {_account(match)}", _which_model(file)
        )
    if broken := [key for key, tensor in match.tensors.items() if not tensor.isfinite().all()]:
        raise UserError(
            f"{path} holds weights that are not finite: {_some(broken)}.",
            "Use a file saved before that training diverged.",
        )
    network.load_state_dict(match.tensors, strict=False)
    clean = not (match.missing or match.misshapen or match.unexpected)
    level = logging.INFO if clean else logging.WARNING
    log.log(level, "Weights from %s: %s\n%s", path, _account(match), match.head)
    return "head.weight" in match.tensors


def _share_of_backbone(network: Network, match: Match) -> float:
    """How much of it is matched: by tensors or by numbers, whichever is less."""
    sizes = {f"backbone.{k}": p.numel() for k, p in network.backbone.named_parameters()}
    found = [size for key, size in sizes.items() if key in match.tensors]
    return min(len(found) / len(sizes), sum(found) / sum(sizes.values()))


def _account(match: Match) -> str:
    kinds = {"missing": match.missing, "unexpected": match.unexpected, "misshapen": match.misshapen}
    counts = ", ".join(f"{len(keys)} {kind}" for kind, keys in kinds.items())
    details = "".join(f"\n  {kind}: {_some(keys)}" for kind, keys in kinds.items() if keys)
    return f"{len(match.tensors)} loaded, {counts}.{details}"


def _some(keys: list[str], limit: int = 6) -> str:
    more = f" and {len(keys) - limit} more" if len(keys) > limit else ""
    return "; ".join(keys[:limit]) + more


def _which_model(file: WeightsFile) -> str:
    name = (file.architecture or {}).get("name") or file.entries.get("arch")
    hint = f" The file says that it is {name}." if isinstance(name, str) else ""
    return f"Set model= or model.name= to the architecture that the weights are for.{hint}"
