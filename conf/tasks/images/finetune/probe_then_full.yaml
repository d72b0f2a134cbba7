# Train the head for finetune.probe_epochs, then everything.
defaults: [auto, _self_]

strategy: probe_then_full
