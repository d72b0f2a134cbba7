_target_: onward.tasks.tabular.data.TabularData
rows: 3000
batch_size: 48
num_workers: auto
