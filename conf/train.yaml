# docs/configuration.md explains every key.
defaults:
  - _self_
  - generator: small
  - degenerator: conv
  - critic: null  # the recipes that have one choose it, and its objective
  - gan: null
  - degradation: null  # null: LR is supplied, or made by bicubic
  - recipe: cycle
  - experiment: null

data:
  hr: null  # null: the demo photos
  lr: null  # null: made from HR by bicubic
  extra_hr: null  # HR that has no LR, for recipe=few_pairs
  val_hr: null  # null: a few training images are held out
  val_lr: null
  flip: auto  # flips and quarter turns; auto: only when LR is made here
  invert: false  # true: half of the patches are negatives
  overfit: false  # true: train and validate on one patch
  zooms: auto  # factors by which HR is also shrunk; auto: six, for a small set whose LR is made here
  memory_gb: 1  # images that would take more, decoded, go to a memory-mapped cache
  cache_dir: null  # null: ~/.cache/cycletrain

scale: 4
color: luma

steps: 3000  # batches
batch_size: 16
patch_size: 18  # LR pixels
accumulate: 1  # micro-batches that one batch is split into
seed: 0
precision: auto
devices: 1  # processes; torchrun and SLURM set their own number
fast: true  # false: the plain path, with nothing fused, compiled or captured
compile: auto  # auto: when the run is long enough to repay it

optim:
  generator:
    learning_rate: 2e-4  # a generator's own file may raise it
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
    schedule:
      _target_: cycletrain.engine.schedule.Schedule
      shape: linear
      warmup: 0.03  # of the run
  degenerator:
    learning_rate: 1e-3
    optimizer:
      _target_: torch.optim.Adam
      _partial_: true
    schedule:
      _target_: cycletrain.engine.schedule.Schedule
      shape: linear
      warmup: 0.03
max_norm: 0.1  # limit on each network's gradient norm; null: no clipping
ema_decay: null  # of the generator's moving average, such as 0.999; null: none

log_every: 25  # steps
gradients_every: 500  # each term's gradient norm, and the cosines between them; null: never
validate_every: 500
checkpoint_every: 500

run_dir: runs/${now:%Y-%m-%d_%H-%M-%S}
resume: null
init_from: null
trust: false

wandb:
  mode: auto
  project: cycletrain
