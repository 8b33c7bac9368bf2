# DAT-light. Patches are padded to a multiple of 32. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: DAT
channels: ${channels:${color}}
scale: ${scale}
arguments:
  embed_dim: 60
  depth: [18]
  num_heads: [6]
  split_size: [8, 32]
  expansion_factor: 2
  resi_connection: 3conv
  upsampler: pixelshuffle
