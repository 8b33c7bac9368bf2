# @package _global_
# Real-ESRGAN's networks, degradations and sizes (Wang et al. 2021), for a GPU. It needs the perceptual
# extra, and a smooth RRDB as init_from. See docs/gans.md.
defaults:
  - override /recipe: adversarial
  - override /generator: rrdb
  - override /critic: unet
  - override /degradation: realesrgan

steps: 400000
batch_size: 48
patch_size: 64
losses:
  generator:
    dssim: {weight: 0}
    texture: {weight: 0}
    perceptual:
      share: 0.5
      loss: {model: vgg16.tv_in1k, layers: [0, 1, 2, 3, 4]}
    adversarial: {share: 0.2}
  critic:
    r1: {weight: 0}
optim:
  generator:
    learning_rate: 1e-4
    optimizer: {betas: [0.9, 0.99]}
    schedule: {shape: constant, warmup: 0.001}
  critic:
    learning_rate: 1e-4
    optimizer: {betas: [0.9, 0.99]}
    schedule: {shape: constant, warmup: 0.001}
log_every: 200
gradients_every: 5000
validate_every: 5000
checkpoint_every: 5000
