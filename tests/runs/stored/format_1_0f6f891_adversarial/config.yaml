format_version: 1
recipe:
  _target_: cycletrain.recipes.Adversarial
generator:
  _target_: cycletrain.networks.Compact
  channels: 1
  scale: 2
  width: 4
  depth: 1
degenerator:
  _target_: cycletrain.networks.ConvDegenerator
  channels: 1
  scale: 2
  width: 32
  depth: 2
noise: null
critic:
  _target_: cycletrain.networks.PatchCritic
  channels: 1
  width: 4
  depth: 1
degradation: null
calibration: null
networks: {}
freeze: []
weights: {}
losses:
  generator:
    pixel:
      weight: 1.0
      share: null
      every: 1
      of: reconstruction
      loss:
        _target_: cycletrain.losses.L1
    dssim:
      weight: 0.5
      share: null
      every: 1
      of: reconstruction
      loss:
        _target_: cycletrain.losses.SSIMLoss
    perceptual:
      weight: 0.0
      share: null
      every: 1
      of: reconstruction
      loss:
        _target_: cycletrain.losses.Perceptual
        model: resnet18.a1_in1k
        layers:
        - 0
        - 1
        - 2
        weights: null
    adversarial:
      weight: 0.005
      share: null
      every: 1
      of: scores
      loss:
        _target_: cycletrain.losses.FoolingLoss
        kind: non_saturating
        relativistic: false
  degenerator: {}
  noise: {}
  critic:
    adversarial:
      weight: 1.0
      share: null
      every: 1
      of: scores
      loss:
        _target_: cycletrain.losses.CriticLoss
        kind: non_saturating
        relativistic: false
    r1:
      weight: 0.1
      share: null
      every: 16
      of: slope_at_real
      loss:
        _target_: cycletrain.losses.R1
shares_every: 32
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
    ema_decay: null
  degenerator:
    learning_rate: 0.001
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
    schedule:
      _target_: cycletrain.engine.schedule.Schedule
      shape: linear
      warmup: 0.03
    ema_decay: null
  noise: null
  critic:
    learning_rate: 0.001
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
      betas:
      - 0.5
      - 0.99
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
ema_decay: 0.999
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
scale: 2
color: luma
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
run_dir: /runs/format_1_0f6f891_adversarial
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
