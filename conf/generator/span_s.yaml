# SPAN at the paper's width. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: SPAN
channels: ${channels:${color}}
scale: ${scale}
arguments:
  feature_channels: 48
  norm: false  # true for the paper's own weights
