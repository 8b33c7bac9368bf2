# HAT-M. Patches are padded to a multiple of 16. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: HAT
channels: ${channels:${color}}
scale: ${scale}
arguments:
  embed_dim: 180
  depths: [6, 6, 6, 6, 6, 6]
  num_heads: [6, 6, 6, 6, 6, 6]
  window_size: 16
  compress_ratio: 3
  squeeze_factor: 30
  mlp_ratio: 2.0
