# The critic of ESRGAN: one score per patch. Theirs have 128 HR pixels, or 256 at depth 6.
_target_: cycletrain.networks.VGGCritic
channels: ${channels:${color}}
width: 64
depth: 5
