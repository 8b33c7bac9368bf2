# SAFMN-L. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: SAFMN
channels: ${channels:${color}}
scale: ${scale}
arguments:
  dim: 128
  n_blocks: 16
