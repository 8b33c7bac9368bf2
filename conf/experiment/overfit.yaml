# @package _global_
# Can this set-up learn at all? It trains and validates on one patch, and should end far above bicubic.
data:
  overfit: true
  flip: false
  zooms: [1]
steps: 500
batch_size: 1
patch_size: 24
compile: false
gradients_every: 100
validate_every: 100
