"""Ranks fall back from a fast way together, and the user is told once for each cause."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from cycletrain.engine.fast.declining import Declined, Uncheckable, Unfreezable

logger = logging.getLogger(__name__)

Gather = Callable[[Any], list[Any]]
"""From this rank's value to every rank's."""

# From the one that rules out most.
_KINDS = Unfreezable, Declined, Uncheckable


class Fallbacks:
    def __init__(self, gather: Gather) -> None:
        self._gather = gather
        self._said: set[str] = set()

    def agree(self, own: Declined | None) -> Declined | None:
        """The gravest objection of any rank."""
        everyones = self._gather(own and (_KINDS.index(type(own)), own.cause, own.remedy))
        objections = [(each[0], rank) for rank, each in enumerate(everyones) if each]
        if not objections:
            return None
        _, rank = min(objections)
        kind, cause, remedy = everyones[rank]
        return _KINDS[kind](f"{cause} (on rank {rank})" if rank else cause, remedy)

    def say(self, subject: str, ways: Sequence[str], declined: Declined) -> None:
        """By the remedy, because one fault differs by another amount in each variant."""
        key = f"{ways[-1]}: {declined.remedy}"
        if key not in self._said:
            self._said.add(key)
            what = ", and not ".join(ways)
            logger.warning("%s is not %s, because %s. %s", subject, what, declined.cause, declined.remedy)
