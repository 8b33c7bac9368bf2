# @package _global_
losses:
  critic:
    adversarial:
      weight: 1.0
      of: scores
      loss: {_target_: cycletrain.losses.CriticLoss, kind: wasserstein, relativistic: false}
    gradient_penalty:
      weight: 10.0
      every: 1
      of: slope_between
      loss: {_target_: cycletrain.losses.GradientPenalty}
