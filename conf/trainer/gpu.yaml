defaults: [default, _self_]

accelerator: gpu
devices: 1
