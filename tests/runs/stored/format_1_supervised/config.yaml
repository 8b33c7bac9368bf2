format_version: 1
recipe:
  _target_: cycletrain.recipes.Supervised
generator:
  _target_: cycletrain.networks.Compact
  channels: 1
  scale: 2
  width: 4
  depth: 2
degenerator:
  _target_: cycletrain.networks.ConvDegenerator
  channels: 1
  scale: 2
  width: 32
  depth: 2
noise: null
critic: null
degradation:
  _target_: cycletrain.data.degradations.Pipeline
  scale: 2
  stages:
    blur:
      _target_: cycletrain.data.degradations.Blur
      kinds: anisotropic
      sigma:
      - 0.2
      - 3
      sigma_across: null
      angle:
      - 0
      - 180
      size: 21
      probability: 1
    resample:
      _target_: cycletrain.data.degradations.Resample
      modes: bicubic
      antialias: true
    noise:
      _target_: cycletrain.data.degradations.Noise
      kinds: gaussian
      sigma:
      - 0
      - 10
      grey: 0.4
      probability: 1
    jpeg:
      _target_: cycletrain.data.degradations.Jpeg
      quality:
      - 60
      - 95
      probability: 1
losses:
  generator:
    charbonnier:
      weight: 0.1
      every: 1
      of: reconstruction
      loss:
        _target_: cycletrain.losses.Charbonnier
        epsilon: 0.001
    dssim:
      weight: 0.9
      every: 1
      of: reconstruction
      loss:
        _target_: cycletrain.losses.SSIMLoss
    identity:
      weight: 0.5
      every: 1
      of: reconstruction
      loss:
        _target_: cycletrain.losses.L1
  degenerator: {}
  noise: {}
  critic: {}
optim:
  generator:
    learning_rate: 0.003
    optimizer:
      _target_: cycletrain.engine.muon.Muon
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
run_dir: runs/format_1_supervised
resume: null
init_from: null
trust: false
wandb:
  mode: disabled
  project: cycletrain
