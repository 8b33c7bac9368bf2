# PLKSR. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: PLKSR
channels: ${channels:${color}}
scale: ${scale}
arguments:
  dim: 64
  n_blocks: 28
  kernel_size: 17
  use_ea: true
  ccm_type: DCCM
