# @package _global_
# UltraCompact: half the depth of compact.
generator:
  _target_: cycletrain.networks.Compact
  channels: ${channels:${color}}
  scale: ${scale}
  width: 64
  depth: 8

optim:
  generator:
    learning_rate: ${if:${init_from},2e-4,1e-3}  # lower when fine-tuning
