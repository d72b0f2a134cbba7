_target_: own.Data
batch_size: 8
