# @package _global_
# data.lr and data.hr are two sets of unrelated images. The weights are the paper's, which has no `tones`.
defaults:
  - override /critic: patch

recipe:
  _target_: cycletrain.recipes.CycleGAN
  history: 50  # earlier fakes that each critic learns from
  match_tones: auto  # the two sets' histograms; auto: if they differ by more than their scenes explain

networks:
  lr_critic: ${critic}

scale: 1
patch_size: 32
batch_size: 8
max_norm: null

losses:
  # scores are of G(lr); cycle compares D(G(lr)) with lr; identity compares G(hr in the tones of LR) with hr;
  # tones compares the mean colours of G(lr) and of lr in the tones of HR.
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
    tones:
      weight: 10.0
      of: tones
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
