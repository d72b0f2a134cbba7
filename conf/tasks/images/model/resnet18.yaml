defaults: [auto, _self_]

name: timm/resnet18.a1_in1k
