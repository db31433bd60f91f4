"""`synth`."""

from typing import Annotated

import typer

import repairgym
from repairgym.cli import options
from repairgym.cli.mining import Limit, Out, RecipeFile, factory_progress, show_funnel

app = typer.Typer()
_KINDS = "operator, boundary, condition, guard, statement, arguments, model, combined"


@app.command()
def synth(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A git path or URL, OWNER/NAME, or pypi:NAME==VERSION.")
    ],
    out: Out,
    limit: Limit = None,
    seed: Annotated[int, typer.Option(help="Decides the order in which bugs are tried.")] = 0,
    kinds: Annotated[str | None, typer.Option(help=f"Only these, with commas: {_KINDS}.")] = None,
    recipe: RecipeFile = None,
    policy: Annotated[
        str | None, typer.Option(help="A model that writes bugs too, and the statements.", metavar="SPEC")
    ] = None,
    base_url: options.BaseUrl = None,
    backend: options.Backend = "auto",
    workers: options.Workers = None,
    executor: options.Executor = "local",
) -> None:
    """Make validated tasks by putting bugs into a project's working code."""
    with factory_progress("Injecting", limit) as show:
        funnel = repairgym.synth(
            source,
            out=out,
            limit=limit,
            seed=seed,
            kinds=None if kinds is None else [kind.strip() for kind in kinds.split(",") if kind.strip()],
            recipe=recipe,
            policy=policy,
            base_url=base_url,
            backend=backend,
            workers=workers,
            executor=executor,
            on_result=show,
        )
    show_funnel(funnel, out)
