# @package _global_
# EDSR's baseline model, loss, patch and batch (Lim et al. 2017), for a GPU.
# Our bicubic is the one that made DIV2K's LR.
defaults:
  - override /recipe: supervised
  - override /generator: edsr

data:
  hr: DIV2K/DIV2K_train_HR
steps: 300000
batch_size: 16
patch_size: 48
losses:
  generator:
    charbonnier: {weight: 0}
    dssim: {weight: 0}
    identity: {weight: 1.0}  # L1
optim:
  generator:
    schedule: {shape: cosine, warmup: 0.005}
log_every: 200
gradients_every: 5000
validate_every: 5000
checkpoint_every: 5000
