defaults: [auto, _self_]

name: timm/resnet50.a1_in1k
