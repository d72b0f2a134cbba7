defaults: [auto, _self_]

name: small_cnn
