# Every `auto` here is chosen in src/onward/tasks/images/defaults.py.
_target_: onward.tasks.images.model.classifier.ImageClassifier # or a subclass
_predictor_: onward.tasks.images.predictor.Classifier # for predict, export and onward.load

name: auto # small_cnn, timm/..., torchvision/..., or another Hugging Face name or folder
revision: auto # a hub model's branch, tag or commit; auto becomes the commit that is used
backbone: null # instead of a name: a _target_ that builds your own nn.Module
pretrained: auto # hub weights; auto is true unless `weights` is given or there are none
weights: null # a file to start from; never a resume
keep_strategy: true # finetune=auto becomes the strategy of the run that the file comes from
carry_over: false # take that file's optimizer moments, scaler and epoch too
crop: auto # the share of a picture's shorter side that validation keeps
taps: auto # how many earlier blocks the head reads beside the last
tap_spread: auto # also how much each of those, and the last, varies over the picture
flip_average: false # score and predict each picture with its mirror image, at twice the cost

dropout: 0.0 # before the head
label_smoothing: 0.0
mixup: 0.0 # the alpha of each; 0 is off, and with both on a batch gets one of the two
cutmix: 0.0
class_weights: null # balanced, or a list with one weight a class
top_k: 5 # reported where there are more classes than this
references: 2048 # the most training pictures whose features are kept for `reject=`; 0 keeps none

activation_checkpointing: false # less memory, for a second forward pass
compile: auto # torch.compile; auto is true for long runs on CUDA
