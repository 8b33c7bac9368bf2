# The second-order model of Real-ESRGAN (Wang et al. 2021), with the ranges that it published for x4.
_target_: cycletrain.data.degradations.Pipeline
scale: ${scale}
stages:
  blur:
    _target_: cycletrain.data.degradations.Blur
    kinds:  # a tenth are sinc; the rest split 45:25:12:3:12:3
      isotropic: 0.405
      anisotropic: 0.225
      generalized_isotropic: 0.108
      generalized_anisotropic: 0.027
      plateau_isotropic: 0.108
      plateau_anisotropic: 0.027
      sinc: 0.1
    sigma: [0.2, 3]
    beta: [0.5, 4]
    plateau_beta: [1, 2]
    cutoff: [0.2, 1]
    size: [7, 21]
    probability: 1
  resample:
    _target_: cycletrain.data.degradations.Resample
    zoom: [0.15, 1.5]
    of: hr
    directions: {down: 0.7, keep: 0.1, up: 0.2}
    modes: [area, bilinear, bicubic]
    antialias: false
  noise:
    _target_: cycletrain.data.degradations.Noise
    kinds: [gaussian, poisson]
    sigma: [1, 30]
    poisson_sigma: [0.8, 48]  # 16 levels for each unit of the published scale, 0.05 to 3
    grey: 0.4
    probability: 1
  jpeg:
    _target_: cycletrain.data.degradations.Jpeg
    quality: [30, 95]
    probability: 1

  blur2:
    _target_: cycletrain.data.degradations.Blur
    kinds:  # a tenth are sinc; the rest split 45:25:12:3:12:3
      isotropic: 0.405
      anisotropic: 0.225
      generalized_isotropic: 0.108
      generalized_anisotropic: 0.027
      plateau_isotropic: 0.108
      plateau_anisotropic: 0.027
      sinc: 0.1
    sigma: [0.2, 1.5]
    beta: [0.5, 4]
    plateau_beta: [1, 2]
    cutoff: [0.2, 1]
    size: [7, 21]
    probability: 0.8
  resample2:
    _target_: cycletrain.data.degradations.Resample
    zoom: [0.3, 1.2]
    of: lr
    directions: {down: 0.4, keep: 0.3, up: 0.3}
    modes: [area, bilinear, bicubic]
    antialias: false
  noise2:
    _target_: cycletrain.data.degradations.Noise
    kinds: [gaussian, poisson]
    sigma: [1, 25]
    poisson_sigma: [0.8, 40]  # 16 levels for each unit of the published scale, 0.05 to 2.5
    grey: 0.4
    probability: 1

  # Half of the samples get their second JPEG before the last resize and its ringing, and the rest after.
  jpeg2:
    _target_: cycletrain.data.degradations.Jpeg
    quality: [30, 95]
    probability: 0.5
  resample3:
    _target_: cycletrain.data.degradations.Resample
    modes: [area, bilinear, bicubic]
    antialias: false
  ringing:
    _target_: cycletrain.data.degradations.Blur
    kinds: sinc
    cutoff: [0.333, 1]
    size: [7, 21]
    probability: 0.8
  jpeg3:
    _target_: cycletrain.data.degradations.Jpeg
    quality: [30, 95]
    unless: jpeg2
