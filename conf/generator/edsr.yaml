# @package _global_
# The baseline model of the EDSR paper. Its large model is width 256, depth 32, residual_scale 0.1.
generator:
  _target_: cycletrain.networks.EDSR
  channels: ${channels:${color}}
  scale: ${scale}
  width: 64
  depth: 16
  residual_scale: 1.0
