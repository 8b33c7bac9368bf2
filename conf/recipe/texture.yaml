# @package _global_
# Start it from a trained model, with init_from. experiment=texture_cpu sizes it for two cores.
defaults:
  - override /critic: detail

recipe:
  _target_: cycletrain.recipes.Texture

losses:
  # reconstruction compares G(lr) with hr; scores are the critic's.
  generator:
    pixel:
      weight: 1.0  # it takes what the shares leave
      of: reconstruction
      loss: {_target_: cycletrain.losses.L1}
    texture:
      share: 0.45
      of: reconstruction
      loss: {_target_: cycletrain.losses.TextureLoss, contrast: 1.35, scale: "${scale}"}
    adversarial:
      share: 0.25
      of: scores
      loss: {_target_: cycletrain.losses.FoolingLoss, kind: "${losses.critic.adversarial.loss.kind}"}
    grid:
      share: 0.1
      of: reconstruction
      loss: {_target_: cycletrain.losses.GridLoss, scale: "${scale}"}
  critic:
    adversarial:
      weight: 1.0
      of: scores
      loss: {_target_: cycletrain.losses.CriticLoss, kind: non_saturating}

optim:
  critic:
    learning_rate: 5e-4
    optimizer: {_target_: torch.optim.Adam, _partial_: true, betas: [0.5, 0.99]}
    schedule: {_target_: cycletrain.engine.schedule.Schedule, shape: linear, warmup: 0.03}
max_norm: null
ema_decay: 0.99
monitor: val/texture  # PSNR would prefer the weights that have had the least GAN training
