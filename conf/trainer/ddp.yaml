# Every visible GPU. On the CPU, add trainer.devices=N.
defaults: [default, _self_]

strategy: ddp
