# @package _global_
# An x4 luma model from T91, in under ten minutes on two CPU cores. See docs/measurements.md.
defaults:
  - override /recipe: supervised

generator: {width: 32, depth: 8}
color: luma
steps: 21000
batch_size: 8
patch_size: 24
compile: true
data:
  invert: true
  zooms: [1, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5, 0.45, 0.4]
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
validate_every: 3000
checkpoint_every: 3000
