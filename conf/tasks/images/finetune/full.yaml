# Train everything from the start.
defaults: [auto, _self_]

strategy: full
