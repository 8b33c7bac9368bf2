# Swin2SR-L. Patches are padded to a multiple of 8. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: Swin2SR
channels: ${channels:${color}}
scale: ${scale}
arguments:
  img_size: 64
  embed_dim: 240
  depths: [6, 6, 6, 6, 6, 6, 6, 6, 6]
  num_heads: [8, 8, 8, 8, 8, 8, 8, 8, 8]
  window_size: 8
  mlp_ratio: 2.0
  upsampler: nearest+conv
  resi_connection: 3conv
