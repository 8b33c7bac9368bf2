# @package _global_
# SRVGG-style: plain convolutions at LR size.
generator:
  _target_: cycletrain.networks.Compact
  channels: ${channels:${color}}
  scale: ${scale}
  width: 64
  depth: 16

optim:
  generator:
    learning_rate: ${if:${init_from},2e-4,1e-3}  # lower when fine-tuning
