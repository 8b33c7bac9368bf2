# Judges blur and noise, whatever the scene.
_target_: cycletrain.networks.TextureCritic
channels: ${channels:${color}}
width: 32
depth: 3
