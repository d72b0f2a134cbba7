# Shards the weights and the optimizer over the devices.
defaults: [default, _self_]

strategy: fsdp
