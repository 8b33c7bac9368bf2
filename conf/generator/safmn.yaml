# SAFMN. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: SAFMN
channels: ${channels:${color}}
scale: ${scale}
arguments:
  dim: 36
  n_blocks: 8
