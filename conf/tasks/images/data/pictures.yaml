_task_: onward.tasks.images.task.ImageTask
_name_: digits # of a run that has no name and no root

# Where the pictures are. With all three null: the built-in digits.
root: null # a folder with class folders, tables of labels or Parquet files
labels: null # a table of files and labels, or one a split: {train: FILE, val: FILE}
corrections: null # a table of path,label on top of those, or several; a blank label drops a picture
dataset: null # a torchvision data set by name, such as FashionMNIST
labels_from: null # folders, names for beagle_12.jpg, or literal; null finds folders and tables
name_pattern: null # for other names: a regular expression whose group is the label
separator: null # between the labels in one cell; null finds it
columns: # of the table or the Parquet files; null finds them by their headers
  file: null
  label: null # or a list of 0/1 columns
  split: null
  group: null
problem: auto # multiclass, multilabel or regression; auto is multilabel for 0/1 columns
max_skipped: 0.25 # a larger share of unusable files is an error

# Used where the data has no validation split of its own.
val_fraction: auto
split_seed: auto # the run's seed
split_by: content # a picture keeps its split when the data changes; order shuffles the list
folds: null # k-fold cross-validation instead, validating on `fold`
fold: 0

batch_size: auto # of one optimizer step, over all devices: about 48, or more for much data on a GPU
image_size: auto
try_larger: true # let `auto` go on to larger pictures where a sample shows a clear gain
fit: crop # to a square; pad and squash keep the whole picture
levels: auto # [black, white] for pictures of more than 8 bits; auto measures one pair for the set
bands: null # which bands are red, green and blue, counted from 1, such as [4,3,2]
num_workers: auto
cache_gb: 20 # the bound on decoded pictures kept on disk, for all runs together

augment: auto # none, shift, flip, turn, no_flip, standard, overhead, strong
augment_on: auto # cpu (by the picture) or device (by the batch)
resident: auto # keep the decoded pictures on the device; auto does on a GPU where they fit
transform: null # a _target_ that is called on each uint8 training picture, after `augment`
balanced: false # draw every class equally often
grow_epochs: 0 # progressive resizing: from half size to full over this many epochs
