# wandb sweep wandb-sweep.yaml, and then the `wandb agent` command that it prints.
method: bayes
metric:
  name: val/ssim
  goal: maximize
parameters:
  losses.generator.dssim.weight: {distribution: log_uniform_values, min: 0.01, max: 3.0}
  losses.generator.cycle.weight: {distribution: log_uniform_values, min: 0.01, max: 3.0}
  optim.generator.learning_rate: {distribution: log_uniform_values, min: 0.0003, max: 0.01}
  max_norm: {values: [0.1, null]}
  steps: {value: 600}
program: cycletrain
command:
  - ${env}
  - ${program}
  - train
  - monitor=val/ssim
  - ${args_no_hyphens}
