# Train the head and the blocks that finetune.blocks selects.
defaults: [auto, _self_]

strategy: partial
