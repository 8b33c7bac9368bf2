# DRCT-L. Patches are padded to a multiple of 16. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: DRCT
channels: ${channels:${color}}
scale: ${scale}
arguments:
  embed_dim: 180
  depths: [6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6]
  num_heads: [6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6]
  window_size: 16
  mlp_ratio: 2.0
  upsampler: pixelshuffle
