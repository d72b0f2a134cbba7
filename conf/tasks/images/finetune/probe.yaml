# Train the head only.
defaults: [auto, _self_]

strategy: probe
