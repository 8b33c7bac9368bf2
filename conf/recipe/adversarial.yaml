# @package _global_
# Start it from a trained model, with init_from.
defaults:
  - override /critic: patch
  - override /gan: non_saturating

recipe:
  _target_: cycletrain.recipes.Adversarial

losses:
  # reconstruction compares G(lr) with hr; scores are the critic's.
  generator:
    pixel:
      weight: 1.0
      of: reconstruction
      loss: {_target_: cycletrain.losses.L1}
    dssim:
      weight: 0.5  # without it, a small generator drifts from the true structure
      of: reconstruction
      loss: {_target_: cycletrain.losses.SSIMLoss}
    texture:
      weight: 0.1
      of: reconstruction
      loss: {_target_: cycletrain.losses.TextureLoss, scale: "${scale}"}
    perceptual:
      weight: 0  # 1 suits it. It needs the `perceptual` extra, and downloads its network
      of: reconstruction
      loss: {_target_: cycletrain.losses.Perceptual, model: resnet18.a1_in1k, layers: [0, 1, 2], weights: null}
    adversarial:
      weight: 0.005
      of: scores
      loss:
        _target_: cycletrain.losses.FoolingLoss
        kind: ${losses.critic.adversarial.loss.kind}
        relativistic: ${losses.critic.adversarial.loss.relativistic}

optim:
  critic:
    learning_rate: 1e-3
    optimizer: {_target_: torch.optim.Adam, _partial_: true, betas: [0.5, 0.99]}
    schedule: {_target_: cycletrain.engine.schedule.Schedule, shape: linear, warmup: 0.03}
max_norm: null  # clipping would undo the lazy penalty's weight
ema_decay: 0.999
monitor: val/texture  # PSNR would prefer the weights that have had the least GAN training
