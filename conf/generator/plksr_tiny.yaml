# PLKSR-tiny. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: PLKSR
channels: ${channels:${color}}
scale: ${scale}
arguments:
  dim: 64
  n_blocks: 12
  kernel_size: 13
  use_ea: false
  ccm_type: DCCM
