"""Limits on work that count steps, not seconds, so that every machine gives the same answer."""

from dataclasses import dataclass


@dataclass(slots=True)
class Budget:
    left: int

    def spend(self, cost: int) -> bool:
        """Take `cost` if that much is left."""
        if cost > self.left:
            return False
        self.left -= cost
        return True
