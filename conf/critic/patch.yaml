# One score per patch of about 40 pixels.
_target_: cycletrain.networks.PatchCritic
channels: ${channels:${color}}
width: 32
depth: 3
