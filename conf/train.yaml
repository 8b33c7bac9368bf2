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

calibration: null  # few_pairs and unpaired measure the camera first
networks: {}  # others than generator, degenerator, critic and noise, each a _target_
freeze: []  # networks that the recipe would train, to hold still
weights: {}  # a network's name, and the MODEL whose weights it starts from

data:
  hr: null  # null: the demo photos
  lr: null  # null: made from HR by bicubic
  extra_hr: null  # HR that has no LR, for recipe=few_pairs
  val_hr: null  # null: a few training images are held out
  val_lr: null
  val_share: 0.2  # of each image, held out where they are too few to spare one
  hold_out: scenes  # what leaves training with a validation image: scenes, copies (exact ones), or files
  read: auto  # basic: no AVIF or HEIC, and LR files that lie among the HR are read as HR
  strict: true  # false: accept pairs of different scenes, mismatched encodings, and a list's unused LR
  dataset: null  # a _target_ of your own, in place of the folders
  val_dataset: null
  workers: 0  # processes that load data.dataset; 0: the training process does
  flip: auto  # flips and quarter turns; auto: only when LR is made here
  invert: false  # true: half of the patches are negatives
  overfit: false  # true: train and validate on one patch
  zooms: auto  # factors by which HR is also shrunk; auto: six, for a small set whose LR is made here
  memory_gb: 1  # images that would take more, decoded, go to a memory-mapped cache
  cache_dir: null  # null: ~/.cache/cycletrain

scale: 4
color: rgb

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
shares_every: 32  # steps between the measurements that set the weights of terms with a share
max_norm: auto  # limit on each network's gradient norm, or null; auto: 0.1, unless a loop steps by hand
ema_decay: null  # of the generator's moving average, such as 0.999; null: none

log_every: 25  # steps
gradients_every: 500  # each term's gradient norm, and the cosines between them; null: never
validate_every: ${_interval:${oc.select:steps},${oc.select:log_every}}  # a sixth of the run, from 20 to 500
checkpoint_every: 500

perceptual:
  metrics: []  # lpips and dists, for validation; as monitor, either turns itself on
  weights: null  # VGG16's, as a file; null: from the Hugging Face Hub

monitor: val/psnr  # decides best/, patience, what a sweeper gets, and compare's ranking
monitor_mode: null  # min or max, for a metric of your own
patience: null  # validations without a better monitor before the run stops
max_time: null  # DD:HH:MM:SS
bug: null  # an entry of `cycletrain bugs`, to train with

# Your own, each a _target_.
metrics: {}
callbacks: {}
loggers: {}

run_dir: runs/${now:%Y-%m-%d_%H-%M-%S}
resume: null
init_from: null
trust: false

wandb:
  mode: auto
  project: ${_variable:WANDB_PROJECT,cycletrain}
  name: null  # null: WANDB_NAME, or the run folder's
  entity: null
  group: null
  tags: []
  notes: null
  log_images: auto  # crops of the validation images, with their names; auto: only of the demo photos
  log_model: false  # true: the weights become an artifact at the end; all: at each checkpoint
