_task_: onward.tasks.images.task.ImageTask
_name_: digits # of a run that has no name and no root

# Where the pictures are. With all three null: the built-in digits.
root: null # class folders, or Parquet files
labels: null # a CSV, TSV or xlsx table of files and labels
dataset: null # a torchvision data set by name, such as FashionMNIST
columns: # of the table or the Parquet files; null finds them by their headers
  file: null
  label: null
  split: null
  group: null
problem: auto # multiclass, multilabel or regression; auto is multilabel for 0/1 columns
max_skipped: 0.25 # a larger share of unusable files is an error

# Used where the data has no validation split of its own.
val_fraction: auto
split_seed: auto # the run's seed
folds: null # k-fold cross-validation instead, validating on `fold`
fold: 0

batch_size: 48 # of one optimizer step, over all devices
image_size: auto
fit: crop # to a square; pad and squash keep the whole picture
levels: auto # [black, white] for pictures of more than 8 bits; auto measures one pair for the set
bands: null # which bands are red, green and blue, counted from 1, such as [4,3,2]
num_workers: auto
cache_gb: 20 # the bound on decoded pictures kept on disk, for all runs together

augment: auto # none, shift, no_flip, standard, overhead, strong
augment_on: auto # cpu (by the picture) or device (by the batch)
transform: null # a _target_ that is called on each uint8 training picture, after `augment`
balanced: false # draw every class equally often
grow_epochs: 0 # progressive resizing: from half size to full over this many epochs
