"""Gives a task its statement: a real issue, a model's back-translation, or a report of what fails."""

from repairgym.mining.statements.evidence import Evidence
from repairgym.mining.statements.running import ExampleRunner
from repairgym.mining.statements.writer import Writer

__all__ = ["Evidence", "ExampleRunner", "Writer"]
