# @package _global_
# esrgan at half the width and depth.
generator:
  _target_: cycletrain.networks.RRDB
  channels: ${channels:${color}}
  scale: ${scale}
  width: 32
  depth: 12
  growth: 32
  unshuffle: true
