# @package _global_
# The generator of ESRGAN.
generator:
  _target_: cycletrain.networks.RRDB
  channels: ${channels:${color}}
  scale: ${scale}
  width: 64
  depth: 23
  growth: 32
