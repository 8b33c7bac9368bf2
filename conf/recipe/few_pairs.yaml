# @package _global_
defaults:
  - override /degenerator: calibrated

recipe:
  _target_: cycletrain.recipes.FewPairs
  real_share: auto  # of the generator's patches; the rest are made from data.extra_hr
  margin: 3  # LR pixels of context; at least the degenerator's reach

calibration:
  variation: auto  # how far the blur's width differs between patches; auto: as measured
  jpeg: auto  # a quality, or null; auto: as found in the LR

noise:
  _target_: cycletrain.networks.CameraNoise
  channels: ${channels:${color}}
  reach: 1

losses:
  # reconstruction compares G(lr) with hr, on real and made pairs.
  generator:
    charbonnier:
      weight: 1.0
      of: reconstruction
      loss: {_target_: cycletrain.losses.Charbonnier, epsilon: 0.02}
  # reconstruction compares D(hr) with lr, on the real pairs. Only a linear degenerator has a kernel.
  degenerator:
    pixel:
      weight: 1.0
      of: reconstruction
      loss: {_target_: cycletrain.losses.ForgivingL1}
    prior:
      weight: 0.02
      of: kernel
      loss: {_target_: cycletrain.losses.KernelPrior, scale: "${scale}"}
  # residual compares D(hr) + noise with lr, given D(hr).
  noise:
    statistics:
      weight: 1.0
      of: residual
      loss: {_target_: cycletrain.losses.FlatNoiseLoss}

optim:
  noise:
    learning_rate: 3e-2
    optimizer: {_target_: torch.optim.Adam, _partial_: true}
    schedule: {_target_: cycletrain.engine.schedule.Schedule, shape: linear, warmup: 0.03}
