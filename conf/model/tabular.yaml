_target_: onward.tasks.tabular.model.Regressor
features: 10
hidden: 64
dropout: 0.05
