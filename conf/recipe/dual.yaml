# @package _global_
recipe:
  _target_: cycletrain.recipes.Dual

# Both networks learn from the sum of all these terms.
losses:
  # reconstruction compares G(lr) with hr.
  generator:
    pixel:
      weight: 1.0
      of: reconstruction
      loss: {_target_: cycletrain.losses.L1}
  # reconstruction compares D(G(lr)) with lr.
  degenerator:
    pixel:
      weight: 0.1
      of: reconstruction
      loss: {_target_: cycletrain.losses.L1}
