# @package _global_
# A narrow, shallow compact network that trains in a minute or two on a CPU.
generator:
  _target_: cycletrain.networks.Compact
  channels: ${channels:${color}}
  scale: ${scale}
  width: 32
  depth: 4

optim:
  generator:
    learning_rate: ${if:${init_from},2e-4,3e-3}  # lower when fine-tuning
