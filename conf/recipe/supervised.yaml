# @package _global_
recipe:
  _target_: cycletrain.recipes.Supervised

losses:
  # reconstruction compares G(lr) with hr.
  generator:
    charbonnier:
      weight: 0.1
      of: reconstruction
      loss: {_target_: cycletrain.losses.Charbonnier, epsilon: 0.001}
    dssim:
      weight: 0.9
      of: reconstruction
      loss: {_target_: cycletrain.losses.SSIMLoss}
    identity:
      weight: 0.5
      of: reconstruction
      loss: {_target_: cycletrain.losses.L1}
