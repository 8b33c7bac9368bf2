# The classical model, once through: a Gaussian blur, bicubic shrinking, noise and JPEG.
_target_: cycletrain.data.degradations.Pipeline
scale: ${scale}
stages:
  blur:
    _target_: cycletrain.data.degradations.Blur
    kinds: anisotropic
    sigma: [0.2, 3]  # HR pixels
    sigma_across: null  # a second draw of sigma
    angle: [0, 180]
    size: 21
    probability: 1
  resample:
    _target_: cycletrain.data.degradations.Resample
    modes: bicubic
    antialias: true
  noise:
    _target_: cycletrain.data.degradations.Noise
    kinds: gaussian
    sigma: [0, 10]  # 8-bit levels
    grey: 0.4
    probability: 1
  jpeg:
    _target_: cycletrain.data.degradations.Jpeg
    quality: [60, 95]
    probability: 1
