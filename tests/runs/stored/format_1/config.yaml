format_version: 1
recipe:
  _target_: cycletrain.recipes.Cycle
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
  width: 2
  depth: 1
losses:
  generator:
    charbonnier:
      weight: 0.1
      of: reconstruction
      loss:
        _target_: cycletrain.losses.Charbonnier
        epsilon: 0.001
    dssim:
      weight: 0.9
      of: reconstruction
      loss:
        _target_: cycletrain.losses.SSIMLoss
    cycle:
      weight: 1.0
      of: cycle
      loss:
        _target_: cycletrain.losses.L1
    identity:
      weight: 0.5
      of: reconstruction
      loss:
        _target_: cycletrain.losses.L1
  degenerator:
    charbonnier:
      weight: 0.1
      of: reconstruction
      loss:
        _target_: cycletrain.losses.Charbonnier
        epsilon: 0.001
    dssim:
      weight: 0.9
      of: reconstruction
      loss:
        _target_: cycletrain.losses.SSIMLoss
    cycle:
      weight: 1.0
      of: cycle
      loss:
        _target_: cycletrain.losses.L1
    identity:
      weight: 0.5
      of: reconstruction
      loss:
        _target_: cycletrain.losses.L1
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
max_norm: 0.1
ema_decay: 0.9
data:
  hr: null
  lr: null
  val_hr: null
  val_lr: null
  flip: auto
  zooms: auto
scale: 2
color: luma
steps: 150
batch_size: 4
patch_size: 18
accumulate: 1
seed: 0
precision: fp16
devices: 1
log_every: 25
validate_every: 500
checkpoint_every: 500
run_dir: runs/format_1
resume: null
init_from: null
trust: false
wandb:
  mode: disabled
  project: cycletrain
