# @package _global_
losses:
  critic:
    adversarial:
      weight: 1.0
      of: scores
      loss: {_target_: cycletrain.losses.CriticLoss, kind: wasserstein, relativistic: false}
    r1:
      weight: 0
      every: 16
      of: slope_at_real
      loss: {_target_: cycletrain.losses.R1}
    gradient_penalty:
      weight: 10.0
      every: 1
      of: slope_between
      loss: {_target_: cycletrain.losses.GradientPenalty}
