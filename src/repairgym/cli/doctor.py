"""`repairgym doctor`."""

import typer

import repairgym
from repairgym.cli import display


def doctor() -> None:
    """Say what works on this machine, and how to fix what does not."""
    checks = repairgym.doctor()
    display.table(("part", "", "detail"), [(x.name, "ok" if x.ok else "no", x.detail) for x in checks])
    works = {check.name for check in checks if check.ok}
    if "store" not in works or not works & {"native", "docker"}:
        display.say("Episodes cannot run yet: they need the store and one backend.", "red")
        raise typer.Exit(1)
    display.say("Episodes can run. Try `repairgym demo`.")
