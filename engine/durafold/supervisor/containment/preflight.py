"""Looks at the world and asks the model what a spawn would come to. It changes nothing."""

from typing import NamedTuple

from durafold.kits.cleanup.model import Scope
from durafold.supervisor.containment import cgroups, model
from durafold.supervisor.containment.subtree import Obstacle, Subtree


class Site(NamedTuple):
    """One supervisor's place among the cgroups, at one moment."""

    subtree: Subtree | Obstacle
    realm: str

    def path(self, slot: str) -> str | None:
        if isinstance(self.subtree, Obstacle):
            return None
        return cgroups.path_of(self.subtree.path, model.canonical(slot), self.realm)

    def preflight(
        self, slot: str, wish: model.Wish, scope: Scope, generation: str | None
    ) -> model.Verdict:
        path = self.path(slot)
        populated = path is not None and cgroups.is_populated(path)
        return model.judge(wish, scope, generation, self.subtree, populated)
