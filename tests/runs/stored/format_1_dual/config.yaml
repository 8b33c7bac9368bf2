format_version: 1
recipe:
  _target_: cycletrain.recipes.Dual
generator:
  _target_: cycletrain.networks.Compact
  channels: 3
  scale: 2
  width: 4
  depth: 1
degenerator:
  _target_: cycletrain.networks.ConvDegenerator
  channels: 3
  scale: 2
  width: 4
  depth: 1
noise: null
critic: null
degradation: null
losses:
  generator:
    pixel:
      weight: 1.0
      every: 1
      of: reconstruction
      loss:
        _target_: cycletrain.losses.L1
  degenerator:
    pixel:
      weight: 0.1
      every: 1
      of: reconstruction
      loss:
        _target_: cycletrain.losses.L1
  noise: {}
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
    learning_rate: 0.001
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
    schedule:
      _target_: cycletrain.engine.schedule.Schedule
      shape: linear
      warmup: 0.03
  noise: null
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
color: rgb
steps: 6
batch_size: 4
patch_size: 12
accumulate: 1
seed: 0
precision: fp16
devices: 1
fast: true
compile: auto
log_every: 4
gradients_every: 500
validate_every: 500
checkpoint_every: 500
run_dir: runs/format_1_dual
resume: null
init_from: null
trust: false
wandb:
  mode: disabled
  project: cycletrain
