# OmniSR. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: OmniSR
channels: ${channels:${color}}
scale: ${scale}
arguments:
  res_num: 5
