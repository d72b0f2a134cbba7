# Train the head and low-rank adapters. Needs the peft extra.
defaults: [auto, _self_]

strategy: lora
