_target_: onward.tasks.tabular.data.TabularData
rows: 3000 # how many rows are generated
batch_size: 48 # rows in one optimizer step, over all devices
num_workers: auto # loader processes for each device
