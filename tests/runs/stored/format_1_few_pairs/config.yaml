format_version: 1
recipe:
  _target_: cycletrain.recipes.FewPairs
  real_share: 0.05
  margin: 3
generator:
  _target_: cycletrain.networks.Compact
  channels: 1
  scale: 2
  width: 4
  depth: 1
degenerator:
  _target_: cycletrain.networks.LinearDegenerator
  channels: 1
  scale: 2
  reach: 3
noise:
  _target_: cycletrain.networks.SensorNoise
  channels: 1
  reach: 1
critic: null
degradation: null
losses:
  generator:
    charbonnier:
      weight: 1.0
      every: 1
      of: reconstruction
      loss:
        _target_: cycletrain.losses.Charbonnier
        epsilon: 0.02
  degenerator:
    pixel:
      weight: 1.0
      every: 1
      of: reconstruction
      loss:
        _target_: cycletrain.losses.L1
    prior:
      weight: 0.02
      every: 1
      of: kernel
      loss:
        _target_: cycletrain.losses.KernelPrior
        scale: 2
  noise:
    statistics:
      weight: 1.0
      every: 1
      of: residual
      loss:
        _target_: cycletrain.losses.NoiseLoss
  critic: {}
optim:
  generator:
    learning_rate: 0.003
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
    schedule:
      _target_: cycletrain.engine.schedule.Schedule
      shape: linear
      warmup: 0.03
  degenerator:
    learning_rate: 0.01
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
    schedule:
      _target_: cycletrain.engine.schedule.Schedule
      shape: linear
      warmup: 0.03
  noise:
    learning_rate: 0.03
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
    schedule:
      _target_: cycletrain.engine.schedule.Schedule
      shape: linear
      warmup: 0.03
  critic: null
max_norm: 0.1
ema_decay: null
data:
  hr: null
  lr: null
  extra_hr: null
  val_hr: null
  val_lr: null
  flip: auto
  invert: false
  overfit: false
  memory_gb: 1.0
  cache_dir: null
  zooms:
  - 1.0
scale: 2
color: luma
steps: 6
batch_size: 4
patch_size: 12
accumulate: 1
seed: 0
precision: auto
devices: 1
fast: true
compile: auto
log_every: 4
gradients_every: 500
validate_every: 500
checkpoint_every: 500
run_dir: runs/format_1_few_pairs
resume: null
init_from: null
trust: false
wandb:
  mode: disabled
  project: cycletrain
