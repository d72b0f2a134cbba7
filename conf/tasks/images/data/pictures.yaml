_task_: onward.tasks.images.task.ImageTask # reads the images, and resolves each `auto`
_target_: onward.tasks.images.data.datamodule.ImageData # the LightningDataModule
_name_: digits # the name of a run that has no name and no root

# Where the images are. If root, labels and dataset are all null, they are the built-in digits.
root: null # class folders, tables of labels or shards: in a folder, a zip, a tar, or at a URL
labels: null # a table of files and labels, or one for each split: {train: FILE, val: FILE}
corrections: null # tables of path,label that go on top of the labels; a blank label drops an image
unlabeled: null # a folder of more images to train on, which teacher= labels
dataset: null # the name of a torchvision data set, such as FashionMNIST
labels_from: null # folders, subfolders, names (as in beagle_12.jpg) or literal; null finds them
name_pattern: null # a regular expression on the file name, whose one group is the label
separator: null # the text between several labels in one cell; null finds it
label_map: null # merges, renames or drops classes, as in {kitten:cat,blurred:null}
stored_labels: false # true takes labels and splits from the run's split.jsonl where the data differs
columns: # of a table or of Parquet files. Give a header or a number; null goes by the headers
  file: null # the column that names the image
  label: null # the column of labels, or a list of columns of 0 and 1
  split: null # the column that says train, val or test
  group: null # images with the same value in this column stay in one split
groups: true # find the id that related images share; named takes only a group column or pattern
group_pattern: null # a regular expression that finds that id in an image's path
problem: auto # multiclass, multilabel or regression; auto goes by the labels
max_skipped: 0.25 # if a larger share of the files is unusable, that is an error

# These apply if the data has no validation split of its own.
val_fraction: auto # the share of the images that is held out for validation
split_seed: auto # decides which images those are; auto is the run's seed
split_by: content # content keeps an image in its split as the data changes; order shuffles the list
folds: null # the number of folds, for cross-validation
fold: null # the one to validate on, counted from 0; null trains each, and then a model on all

batch_size: auto # images in one optimizer step, over all devices; auto is about 48, or more on a GPU
image_size: auto # the side of the square that the model sees, or [height,width], in pixels
try_larger: true # let image_size=auto take larger images where a sample shows a clear gain
fit: auto # crop cuts an image to shape, while pad and squash keep all of it; auto crops only photos
levels: auto # the values of [black, white] in images of more than 8 bits; auto measures them
bands: auto # red, green and blue, counted from 1, as in [4,3,2]; null takes a fourth band as opacity
num_workers: auto # loader processes for each device
cache_gb: 20 # the most gigabytes of decoded and downloaded images on disk, for all runs together
decode_first: auto # decode and check all images before training; auto does so for up to 100,000
shuffle: auto # full, or blocks, which reads few parts of the shards at a time; auto does so for shards

augment: auto # none, shift, flip, turn, no_flip, standard, overhead or strong
augment_on: auto # cpu augments image by image, and device augments a whole batch
resident: auto # keep the decoded images on the device; auto does so on a GPU where they fit
transform: null # a _target_ that is called on each uint8 training image, after `augment`
balanced: false # true draws every class equally often
grow_epochs: 0 # over this many epochs, training images grow from half size to full size
