format_version: 1
recipe:
  _target_: cycletrain.recipes.CycleGAN
  history: 4
generator:
  _target_: cycletrain.networks.Compact
  channels: 3
  scale: 1
  width: 4
  depth: 1
degenerator:
  _target_: cycletrain.networks.ConvDegenerator
  channels: 3
  scale: 1
  width: 4
  depth: 1
noise: null
critic:
  _target_: cycletrain.networks.PatchCritic
  channels: 3
  width: 4
  depth: 1
degradation: null
calibration: null
networks:
  lr_critic:
    _target_: cycletrain.networks.PatchCritic
    channels: 3
    width: 4
    depth: 1
freeze: []
weights: {}
losses:
  generator:
    adversarial:
      weight: 1.0
      share: null
      every: 1
      of: scores
      loss:
        _target_: cycletrain.losses.FoolingLoss
        kind: least_squares
    cycle:
      weight: 10.0
      share: null
      every: 1
      of: cycle
      loss:
        _target_: cycletrain.losses.L1
    identity:
      weight: 5.0
      share: null
      every: 1
      of: identity
      loss:
        _target_: cycletrain.losses.L1
  degenerator:
    adversarial:
      weight: 1.0
      share: null
      every: 1
      of: scores
      loss:
        _target_: cycletrain.losses.FoolingLoss
        kind: least_squares
    cycle:
      weight: 10.0
      share: null
      every: 1
      of: cycle
      loss:
        _target_: cycletrain.losses.L1
    identity:
      weight: 5.0
      share: null
      every: 1
      of: identity
      loss:
        _target_: cycletrain.losses.L1
  noise: {}
  critic:
    adversarial:
      weight: 0.5
      share: null
      every: 1
      of: scores
      loss:
        _target_: cycletrain.losses.CriticLoss
        kind: least_squares
  lr_critic:
    adversarial:
      weight: 0.5
      share: null
      every: 1
      of: scores
      loss:
        _target_: cycletrain.losses.CriticLoss
        kind: least_squares
shares_every: 32
optim:
  generator:
    learning_rate: 0.0002
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
      betas:
      - 0.5
      - 0.999
    schedule:
      _target_: cycletrain.engine.schedule.Schedule
      shape: linear
      warmup: 0.03
    ema_decay: null
  degenerator:
    learning_rate: 0.0002
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
      betas:
      - 0.5
      - 0.999
    schedule:
      _target_: cycletrain.engine.schedule.Schedule
      shape: linear
      warmup: 0.03
    ema_decay: null
  noise: null
  critic:
    learning_rate: 0.0002
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
      betas:
      - 0.5
      - 0.999
    schedule:
      _target_: cycletrain.engine.schedule.Schedule
      shape: linear
      warmup: 0.03
    ema_decay: null
  lr_critic:
    learning_rate: 0.0002
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
      betas:
      - 0.5
      - 0.999
    schedule:
      _target_: cycletrain.engine.schedule.Schedule
      shape: linear
      warmup: 0.03
    ema_decay: null
metrics: {}
perceptual:
  metrics: []
  weights: null
callbacks: {}
loggers: {}
max_norm: null
ema_decay: null
data:
  hr: null
  lr: null
  dataset: null
  val_dataset: null
  extra_hr: null
  val_hr: null
  val_lr: null
  val_share: 0.2
  rules: 2
  flip: auto
  invert: false
  overfit: false
  memory_gb: 1.0
  cache_dir: null
  zooms:
  - 1.0
scale: 1
color: rgb
steps: 12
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
validate_every: 6
checkpoint_every: 500
monitor: val/psnr
monitor_mode: null
patience: null
max_time: null
bug: null
run_dir: /runs/format_1_0f6f891_cyclegan
resume: null
init_from: null
trust: false
wandb:
  mode: disabled
  project: cycletrain
  name: null
  entity: null
  group: null
  tags: []
  notes: null
  log_model: false
