# @package _global_
# A centred kernel of four numbers, which is as much as unpaired images can tell. It may sharpen.
degenerator:
  _target_: cycletrain.networks.LensDegenerator
  channels: ${channels:${color}}
  scale: ${scale}
  reach: 3

optim:
  degenerator:
    learning_rate: 1e-2
