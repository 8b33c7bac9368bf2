# @package _global_
# Gives a smooth model (init_from) texture, in under ten minutes on two CPU cores. See docs/gans.md.
defaults:
  - override /recipe: texture

steps: 2000
batch_size: 8
patch_size: 24
compile: false  # it takes longer than it saves
data:
  zooms: [1]  # shrunk photos teach a coarser grain than real ones have
optim:
  generator:
    learning_rate: 2e-3
    optimizer: {betas: [0.5, 0.99]}
log_every: 100
validate_every: 1000
checkpoint_every: 1000
