"""Generators and degenerators. Each maps N x C x H x W values from 0 to 1 to the same at another size."""

from cycletrain.networks.compact import Compact
from cycletrain.networks.conv import ConvDegenerator
from cycletrain.networks.edsr import EDSR
from cycletrain.networks.linear import LinearDegenerator
from cycletrain.networks.rrdb import RRDB

__all__ = ["EDSR", "RRDB", "Compact", "ConvDegenerator", "LinearDegenerator"]
