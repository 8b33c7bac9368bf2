import math

import torch

from cycletrain.engine.tally import Tally


def test_means_are_of_the_finite_values_since_the_last_take(device):
    tally = Tally()
    for values in ({"a": 1.0, "b": math.nan}, {"a": math.inf, "b": math.nan}, {"a": 5.0}):
        tally.add({name: torch.tensor(value, device=device) for name, value in values.items()})
    counts = tally.take()
    assert (counts["a"].mean, counts["a"].finite, counts["a"].seen) == (3, 2, 3)
    assert math.isnan(counts["b"].mean)
    tally.add({"a": torch.tensor(7.0, device=device)})
    assert {name: count.mean for name, count in tally.take().items()} == {"a": 7}
