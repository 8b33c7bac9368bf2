# RealPLKSR-large. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: RealPLKSR
channels: ${channels:${color}}
scale: ${scale}
arguments:
  dim: 96
  n_blocks: 28
  kernel_size: 17
  use_ea: true
  layer_norm: true
  dysample: false
