# The critic of Real-ESRGAN: one score per pixel. It needs a GPU.
# +critic.original=true makes it exactly theirs, and so does loading their weights.
_target_: cycletrain.networks.UNetCritic
channels: ${channels:${color}}
width: 64
depth: 3
