_target_: onward.tasks.tabular.model.Regressor
features: 10 # columns of the table
hidden: 64 # the width of the hidden layers
dropout: 0.05 # the share of the first hidden layer that training drops
