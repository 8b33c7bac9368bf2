_target_: cycletrain.networks.ConvDegenerator
channels: ${channels:${color}}
scale: ${scale}
width: 32
depth: 2
