# SPAN, as traiNNer-redux sizes it. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: SPAN
channels: ${channels:${color}}
scale: ${scale}
arguments:
  feature_channels: 52
  norm: false
