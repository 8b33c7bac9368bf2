# DAT-2. Patches are padded to a multiple of 32. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: DAT
channels: ${channels:${color}}
scale: ${scale}
arguments:
  embed_dim: 180
  depth: [6, 6, 6, 6, 6, 6]
  num_heads: [6, 6, 6, 6, 6, 6]
  split_size: [8, 32]
  expansion_factor: 2
  resi_connection: 1conv
  upsampler: pixelshuffle
