# @package _global_
# rrdb as Real-ESRGAN has it, which differs at scales 1 and 2.
generator:
  _target_: cycletrain.networks.RRDB
  channels: ${channels:${color}}
  scale: ${scale}
  width: 64
  depth: 23
  growth: 32
  unshuffle: true
