# @package _global_
# A free kernel with room for a camera's blur, and a rate that finds it early in the run.
degenerator:
  _target_: cycletrain.networks.LinearDegenerator
  channels: ${channels:${color}}
  scale: ${scale}
  reach: 3

optim:
  degenerator:
    learning_rate: 1e-2
