_target_: onward.tasks.images.model.classifier.ImageClassifier # the LightningModule
_predictor_: onward.tasks.images.predictor.Classifier # used by predict, serve, export and onward.load

name: auto # the backbone: small_cnn, timm/..., torchvision/..., or a Hugging Face name or folder
revision: auto # a hub model's branch, tag or commit; auto becomes the commit that is used
backbone: null # in place of a name, a _target_ that builds your own nn.Module
pretrained: auto # start from the hub's weights; auto is true if there are any and `weights` is null
weights: null # a checkpoint, a state dict or an export that a new run starts from
keep_strategy: true # let finetune=auto take the strategy of the run that `weights` comes from
carry_over: false # true also takes that file's optimizer moments, loss scale and epoch
crop: auto # the share of an image's shorter side that validation keeps; 0.875 cuts off an eighth
taps: auto # how many earlier blocks of the backbone the head reads, beside its last output
tap_spread: auto # the head also reads how much those outputs vary over the image
flip_average: false # true averages an image with its mirror image when scoring, at twice the cost

dropout: 0.0 # the share of the features that training drops before the head
label_smoothing: auto # the share of each target that is spread over all classes; 0.1 in fine-tuning
mixup: 0.0 # the alpha of the beta distribution by which two images are blended; 0 is off
cutmix: 0.0 # the same, for pasting in a part of another image; with both, a batch gets one of them
class_weights: null # weights of the classes in the loss: balanced, or a list with one for each
top_k: 5 # the k of top-k accuracy, which is reported if there are more classes than that
references: 2048 # the most training images whose features are kept for `reject=`; 0 keeps none

activation_checkpointing: false # true saves memory, at the cost of a second forward pass
compile: auto # use torch.compile; auto does so for long runs on CUDA
