# @package _global_
# Meant for ten seconds of an H100 on T91 + BSD200, but not yet run on a GPU. See docs/measurements.md.
defaults:
  - override /recipe: supervised
  - override /generator: compact

color: luma
steps: 4000
batch_size: 64
patch_size: 24
compile: true
data:
  invert: true
losses:
  generator:
    charbonnier: {weight: 1.0, loss: {epsilon: 0.02}}
    dssim: {weight: 0}
    identity: {weight: 0}
optim:
  generator:
    learning_rate: 2e-3
    optimizer: {_target_: cycletrain.engine.muon.Muon, weight_decay: 0.1}
log_every: 200
validate_every: 4000
checkpoint_every: 4000
