# @package _global_
# A positive, centred kernel, which is as much as unpaired images can tell.
degenerator:
  _target_: cycletrain.networks.BlurDegenerator
  channels: ${channels:${color}}
  scale: ${scale}
  reach: 3

optim:
  degenerator:
    learning_rate: 1e-2
