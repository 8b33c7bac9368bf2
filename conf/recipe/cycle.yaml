# @package _global_
recipe:
  _target_: cycletrain.recipes.Cycle

losses:
  # paired compares G(lr) with hr, and paired_cycle D(G(lr)) with lr. turned is paired again, for the scene
  # flipped or turned, with LR that D helps to make. symmetry compares that output with G(lr), turned.
  generator:
    charbonnier:
      weight: 0.1
      of: paired
      loss: {_target_: cycletrain.losses.Charbonnier, epsilon: 0.001}
    dssim:
      weight: 0.9
      of: paired
      loss: {_target_: cycletrain.losses.SSIMLoss}
    cycle:
      weight: 1.0
      of: paired_cycle
      loss: {_target_: cycletrain.losses.Charbonnier, epsilon: 0.005}
    identity:
      weight: 0.5
      of: paired
      loss: {_target_: cycletrain.losses.L1}
    turned_rmse:
      weight: ${if:${data.flip},4.0,0}
      of: turned
      loss: {_target_: cycletrain.losses.RMSE, epsilon: 0.01}
    turned_dssim:
      weight: ${if:${data.flip},1.2,0}
      of: turned
      loss: {_target_: cycletrain.losses.SSIMLoss}
    symmetry:
      weight: ${if:${data.flip},2.0,0}
      of: symmetry
      loss: {_target_: cycletrain.losses.Charbonnier, epsilon: 0.02}
  # reconstruction compares D(hr) with lr.
  degenerator:
    charbonnier:
      weight: 0.1
      of: reconstruction
      loss: {_target_: cycletrain.losses.Charbonnier, epsilon: 0.001}
    dssim:
      weight: 0.9
      of: reconstruction
      loss: {_target_: cycletrain.losses.SSIMLoss}
    cycle:
      weight: 0.5
      of: paired_cycle
      loss: {_target_: cycletrain.losses.Charbonnier, epsilon: 0.005}
    identity:
      weight: 0.5
      of: reconstruction
      loss: {_target_: cycletrain.losses.L1}
