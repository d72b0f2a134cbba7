# Train the head, then unfreeze blocks from the last to the first.
defaults: [auto, _self_]

strategy: gradual
