# @package _global_
# A free kernel that starts from the calibration. A higher rate would fit the accidents of a few pairs.
degenerator:
  _target_: cycletrain.networks.LinearDegenerator
  channels: ${channels:${color}}
  scale: ${scale}
  reach: 3

optim:
  degenerator:
    learning_rate: ${if:${calibration},1e-5,1e-2}
