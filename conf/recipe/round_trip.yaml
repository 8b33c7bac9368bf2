# @package _global_
# The loop of burn#2077. The generator never sees the real LR, so it suits bicubic LR alone.
recipe:
  _target_: cycletrain.recipes.Cycle

color: luma

losses:
  # reconstruction compares G(D(hr)) with hr; cycle compares D(G(D(hr))) with lr.
  generator:
    charbonnier:
      weight: 0.1
      of: reconstruction
      loss: {_target_: cycletrain.losses.Charbonnier, epsilon: 0.001}
    dssim:
      weight: 0.9
      of: reconstruction
      loss: {_target_: cycletrain.losses.SSIMLoss}
    cycle:
      weight: 1.0
      of: cycle
      loss: {_target_: cycletrain.losses.L1}
    identity:
      weight: 0.5
      of: reconstruction
      loss: {_target_: cycletrain.losses.L1}
  # reconstruction compares D(hr) with lr; cycle compares G(D(hr)) with hr.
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
      weight: 1.0
      of: cycle
      loss: {_target_: cycletrain.losses.L1}
    identity:
      weight: 0.5
      of: reconstruction
      loss: {_target_: cycletrain.losses.L1}
