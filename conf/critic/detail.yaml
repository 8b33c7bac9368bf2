# For the faint detail that recipe=texture shows it. Quick on a CPU.
_target_: cycletrain.networks.DetailCritic
width: 32
