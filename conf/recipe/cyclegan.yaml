# @package _global_
# data.lr and data.hr are two sets of unrelated images. The weights are the paper's.
defaults:
  - override /critic: patch

recipe:
  _target_: cycletrain.recipes.CycleGAN
  history: 50  # earlier fakes that each critic learns from

networks:
  lr_critic: ${critic}

scale: 1
color: rgb
patch_size: 32
batch_size: 8
max_norm: null

losses:
  # scores are of G(lr); cycle compares D(G(lr)) with lr; identity compares G(hr) with hr.
  generator: &translator
    adversarial:
      weight: 1.0
      of: scores
      loss: {_target_: cycletrain.losses.FoolingLoss, kind: least_squares}
    cycle:
      weight: 10.0
      of: cycle
      loss: {_target_: cycletrain.losses.L1}
    identity:
      weight: 5.0  # it needs scale=1
      of: identity
      loss: {_target_: cycletrain.losses.L1}
  degenerator: *translator
  critic: &critic
    adversarial:
      weight: 0.5
      of: scores
      loss: {_target_: cycletrain.losses.CriticLoss, kind: least_squares}
  lr_critic: *critic

optim:
  generator: &adam
    learning_rate: 2e-4
    optimizer: {_target_: torch.optim.Adam, _partial_: true, betas: [0.5, 0.999]}
    schedule: {_target_: cycletrain.engine.schedule.Schedule, shape: linear, warmup: 0.03}
  degenerator: *adam
  critic: *adam
  lr_critic: *adam
