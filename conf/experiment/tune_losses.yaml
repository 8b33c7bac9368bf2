# @package _global_
# Searches the generator's loss weights for SSIM. It needs the `optuna` extra.
defaults:
  - override /hydra/sweeper: optuna

monitor: val/ssim
steps: 600

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    params:
      losses.generator.charbonnier.weight: tag(log, interval(0.01, 3.0))
      losses.generator.dssim.weight: tag(log, interval(0.01, 3.0))
      losses.generator.cycle.weight: tag(log, interval(0.01, 3.0))
      losses.generator.identity.weight: tag(log, interval(0.01, 3.0))
