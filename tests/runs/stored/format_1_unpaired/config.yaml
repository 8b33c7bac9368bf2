format_version: 1
recipe:
  _target_: cycletrain.recipes.Unpaired
  margin: 3
generator:
  _target_: cycletrain.networks.Compact
  channels: 1
  scale: 4
  width: 4
  depth: 1
degenerator:
  _target_: cycletrain.networks.BlurDegenerator
  channels: 1
  scale: 4
  reach: 3
noise:
  _target_: cycletrain.networks.SensorNoise
  channels: 1
  reach: 0
critic:
  _target_: cycletrain.networks.TextureCritic
  channels: 1
  width: 4
  depth: 1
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
    cycle:
      weight: 0.1
      every: 4
      of: cycle
      loss:
        _target_: cycletrain.losses.L1
  degenerator:
    spectrum:
      weight: 1.0
      every: 1
      of: distribution
      loss:
        _target_: cycletrain.losses.SpectrumLoss
    adversarial:
      weight: 4.0
      every: 1
      of: scores
      loss:
        _target_: cycletrain.losses.FoolingLoss
        kind: non_saturating
        relativistic: false
  noise: {}
  critic:
    adversarial:
      weight: 1.0
      every: 1
      of: scores
      loss:
        _target_: cycletrain.losses.CriticLoss
        kind: non_saturating
        relativistic: false
    r1:
      weight: 0.0
      every: 16
      of: slope_at_real
      loss:
        _target_: cycletrain.losses.R1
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
    learning_rate: 0.05
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
    schedule:
      _target_: cycletrain.engine.schedule.Schedule
      shape: linear
      warmup: 0.03
  critic:
    learning_rate: 0.002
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
max_norm: 0.1
ema_decay: 0.9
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
scale: 4
color: luma
steps: 40
batch_size: 2
patch_size: 12
accumulate: 1
seed: 0
precision: auto
devices: 1
fast: true
compile: auto
log_every: 10
gradients_every: 500
validate_every: 20
checkpoint_every: 20
run_dir: runs/format_1_unpaired
resume: null
init_from: null
trust: false
wandb:
  mode: disabled
  project: cycletrain
