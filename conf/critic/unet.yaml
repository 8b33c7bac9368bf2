# The critic of Real-ESRGAN: one score per pixel. It needs a GPU.
_target_: cycletrain.networks.UNetCritic
channels: ${channels:${color}}
width: 64
depth: 3
