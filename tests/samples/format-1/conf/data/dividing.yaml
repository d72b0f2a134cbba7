_target_: own.DividingData
batch_size: 16
