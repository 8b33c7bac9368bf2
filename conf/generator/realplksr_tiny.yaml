# RealPLKSR-tiny. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: RealPLKSR
channels: ${channels:${color}}
scale: ${scale}
arguments:
  dim: 64
  n_blocks: 12
  kernel_size: 13
  use_ea: false
  layer_norm: true
  dysample: false
