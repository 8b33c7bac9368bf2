# @package _global_
losses:
  critic:
    adversarial:
      weight: 1.0
      of: scores
      loss: {_target_: cycletrain.losses.CriticLoss, kind: hinge, relativistic: false}
    r1:
      weight: 0.1
      every: 16
      of: slope_at_real
      loss: {_target_: cycletrain.losses.R1}
