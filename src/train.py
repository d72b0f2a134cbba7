"""Train a model, or continue a run. `onward train` runs this file too.

python src/train.py trainer.devices=4 trainer.precision=16-mixed
python src/train.py ckpt_path=last
"""

import onward


@onward.main(config_path="../conf", config_name="train")
def train(cfg: onward.Settings) -> None:
    """Runs once on each device. `cfg` has the settings, with every `auto` resolved."""
    data = onward.instantiate(cfg.data)
    model = onward.instantiate(cfg.model)

    trainer = onward.Trainer(
        **onward.instantiate(cfg.trainer),
        callbacks=onward.instantiate(cfg.callbacks),  # a list, to which you can add your own
        logger=onward.instantiate(cfg.logger),
    )

    trainer.fit(model, datamodule=data, ckpt_path=cfg.ckpt_path)
    if cfg.test:
        trainer.test(model, datamodule=data, ckpt_path="best")


if __name__ == "__main__":
    train()
