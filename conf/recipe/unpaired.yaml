# @package _global_
defaults:
  - override /degenerator: lens
  - override /critic: texture
  - override /gan: non_saturating

recipe:
  _target_: cycletrain.recipes.Unpaired
  margin: 3  # LR pixels of context; at least the degenerator's reach

calibration:
  variation: auto  # how far the blur's width differs between patches; auto: as measured
  jpeg: auto  # a quality, or null; auto: as found in the LR

noise:
  _target_: cycletrain.networks.CameraNoise
  channels: ${channels:${color}}
  reach: 0  # without pairs, grainy noise could stand in for blur

losses:
  # reconstruction compares G(D(hr) + noise) with hr; cycle compares D(G(lr)) with lr.
  generator:
    charbonnier:
      weight: 1.0
      of: reconstruction
      loss: {_target_: cycletrain.losses.Charbonnier, epsilon: 0.02}
    cycle:
      weight: 0.1
      every: 4  # it costs as much as the rest of the generator's step
      of: cycle
      loss: {_target_: cycletrain.losses.L1}
  # Both the degenerator and the noise learn from these, which compare D(hr) + noise with unrelated LR.
  degenerator:
    spectrum:
      weight: 1.0
      of: distribution
      loss: {_target_: cycletrain.losses.SpectrumLoss}
    adversarial:
      weight: 4.0
      of: scores
      loss:
        _target_: cycletrain.losses.FoolingLoss
        kind: ${losses.critic.adversarial.loss.kind}
        relativistic: ${losses.critic.adversarial.loss.relativistic}
  # The texture critic stretches faint detail on purpose, which a penalty on its slope would forbid.
  critic:
    r1: {weight: 0}

optim:
  noise:
    learning_rate: 5e-2
    optimizer: {_target_: torch.optim.Adam, _partial_: true}
    schedule: {_target_: cycletrain.engine.schedule.Schedule, shape: linear, warmup: 0.03}
  critic:
    learning_rate: 2e-3
    optimizer: {_target_: torch.optim.Adam, _partial_: true, betas: [0.5, 0.99]}
    schedule: {_target_: cycletrain.engine.schedule.Schedule, shape: linear, warmup: 0.03}
