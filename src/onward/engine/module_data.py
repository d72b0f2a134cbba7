"""The data module of `data=null`: it hands on the loaders that the LightningModule owns."""

from lightning import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from onward.engine.errors import UserError

LOADER_HOOKS = ("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")


class ModuleData(LightningDataModule):
    def __init__(self) -> None:  # its signature refuses any data.* setting
        super().__init__()

    def serve(self, module: LightningModule) -> None:
        """Only the hooks that it overrides, so that a split that it lacks is still absent."""
        if not is_overridden("train_dataloader", module):
            raise UserError(
                f"There is no data: data has no _target_, and {type(module).__name__} has no "
                "train_dataloader.",
                "Choose a data config that names a LightningDataModule, or add that hook.",
            )
        self.module = module
        for hook in LOADER_HOOKS:
            if is_overridden(hook, module):
                setattr(self, hook, getattr(module, hook))

    def prepare_data(self) -> None:
        if self._is_read_alone():
            self.module.trainer = self.trainer
            self.module.prepare_data()

    def setup(self, stage: str) -> None:
        if self._is_read_alone():
            self.module.setup(stage)

    def _is_read_alone(self) -> bool:
        """The doctor reads the data before any Trainer has the module, and calls its hooks."""
        return self.trainer is None or self.trainer.lightning_module is not self.module
