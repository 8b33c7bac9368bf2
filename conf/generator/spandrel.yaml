# Any architecture of spandrel, by its class's name. It needs the `spandrel` extra.
_target_: cycletrain.networks.Spandrel
architecture: SPAN
channels: ${channels:${color}}
scale: ${scale}
arguments: {}  # that class's own, such as +generator.arguments.feature_channels=32
