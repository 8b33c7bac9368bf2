# One blur kernel, (2 * reach + 1) * scale HR pixels wide.
_target_: cycletrain.networks.LinearDegenerator
channels: ${channels:${color}}
scale: ${scale}
reach: 2
