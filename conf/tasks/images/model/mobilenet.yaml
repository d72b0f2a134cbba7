defaults: [auto, _self_]
name: timm/mobilenetv3_large_100.ra_in1k
