defaults: [auto, _self_]

name: facebook/dinov2-small
