# @package _global_
# SuperUltraCompact: a narrow ultracompact.
generator:
  _target_: cycletrain.networks.Compact
  channels: ${channels:${color}}
  scale: ${scale}
  width: 24
  depth: 8

optim:
  generator:
    learning_rate: ${if:${init_from},2e-4,1e-3}  # lower when fine-tuning
