"""Warns when a critic has won or collapsed, either of which leaves its opponent nothing to learn from."""

import logging
from collections.abc import Mapping

from cycletrain.engine.tally import Count

logger = logging.getLogger(__name__)

PATIENCE = 200
"""Steps. A sound game passes through both states briefly."""
_WINNING_ACCURACY = 0.99
_LEAST_SPREAD = 1e-3

_ADVICE = {
    "won": "it tells real from fake without fail. Lower optim.critic.learning_rate, raise the weight of its "
    "penalty or of the adversarial term, or start from a better model with init_from.",
    "collapsed": "it gives every image the same score. Lower the weight of its penalty, or change "
    "optim.critic.learning_rate.",
}


class CriticWatch:
    def __init__(self, step: int) -> None:
        self._last_absent = dict.fromkeys(_ADVICE, step)

    def check(self, step: int, counts: Mapping[str, Count]) -> None:
        if "critic/accuracy" not in counts:
            return
        collapsed = counts["critic/spread"].mean < _LEAST_SPREAD
        states = {"collapsed": collapsed, "won": counts["critic/accuracy"].mean > _WINNING_ACCURACY}
        for state, since in list(self._last_absent.items()):
            if not states[state]:
                self._last_absent[state] = step
            elif step - since >= PATIENCE:
                logger.warning("The critic has %s: since step %d %s", state, since, _ADVICE[state])
                del self._last_absent[state]
