"""The gym where language-model agents learn to repair real software.

The names in `__all__` are public, and keep working in every later release. The modules beneath this one
are not, but for the adapters in `repairgym.integrations`. Each name loads on first use.
"""

import importlib
from typing import TYPE_CHECKING

import gymnasium

__version__ = "0.1.0"

_HOMES = {
    "agents.auditing": ("audit",),
    "agents.building": ("build",),
    "agents.policy": ("ContextFull", "Episode", "Policy", "Reply"),
    "agents.replay": ("replay",),
    "datasets.exports": ("export",),
    "datasets.runs": ("Run", "load_run"),
    "datasets.tasks": ("load_tasks",),
    "diagnosis": ("doctor",),
    "envs.tools.tool": ("ToolError", "Workspace"),
    "errors": (
        "BuildError",
        "InputError",
        "PatchError",
        "PolicyError",
        "RepairGymError",
        "SandboxError",
        "SetupError",
    ),
    "harness.evaluation.comparison": ("compare",),
    "harness.evaluation.evaluate": ("evaluate", "merge_reports"),
    "harness.evaluation.validation": ("validate",),
    "harness.grading.grader": ("grade",),
    "harness.problem": ("Problem",),
    "images.built": ("list_images", "prune_images"),
    "images.published": ("pull_images",),
    "images.transfer": ("load_images", "push_images", "save_images"),
    "inference.selection": ("select",),
    "inference.strategies": ("Node", "Search"),
    "inference.verifiers.interface": ("Abstention", "Candidate", "Verifier"),
    "integrations.convert": ("convert_tasks",),
    "mining.difficulty": ("rate_tasks",),
    "mining.mine": ("mine",),
    "mining.synthesis.synth": ("synth",),
    "rl.training": ("train",),
    "rollouts": ("arollout", "rollout"),
    "sandbox.backends": ("get_backend", "layer_files"),
    "sandbox.protocol": ("Backend", "CommandResult", "Entry", "Limits", "Sandbox", "SandboxCrashed"),
    "store.layers": ("Image",),
    "task": ("Recipe", "Task"),
    "trajectory": ("Trajectory",),
    "verdict": ("Verdict",),
    "viewer.page": ("view",),
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULES)

if TYPE_CHECKING:
    from repairgym.agents.auditing import audit as audit
    from repairgym.agents.building import build as build
    from repairgym.agents.policy import (
        ContextFull as ContextFull,
        Episode as Episode,
        Policy as Policy,
        Reply as Reply,
    )
    from repairgym.agents.replay import replay as replay
    from repairgym.datasets.exports import export as export
    from repairgym.datasets.runs import Run as Run, load_run as load_run
    from repairgym.datasets.tasks import load_tasks as load_tasks
    from repairgym.diagnosis import doctor as doctor
    from repairgym.envs.tools.tool import ToolError as ToolError, Workspace as Workspace
    from repairgym.errors import (
        BuildError as BuildError,
        InputError as InputError,
        PatchError as PatchError,
        PolicyError as PolicyError,
        RepairGymError as RepairGymError,
        SandboxError as SandboxError,
        SetupError as SetupError,
    )
    from repairgym.harness.evaluation.comparison import compare as compare
    from repairgym.harness.evaluation.evaluate import evaluate as evaluate, merge_reports as merge_reports
    from repairgym.harness.evaluation.validation import validate as validate
    from repairgym.harness.grading.grader import grade as grade
    from repairgym.harness.problem import Problem as Problem
    from repairgym.images.built import list_images as list_images, prune_images as prune_images
    from repairgym.images.published import pull_images as pull_images
    from repairgym.images.transfer import (
        load_images as load_images,
        push_images as push_images,
        save_images as save_images,
    )
    from repairgym.inference.selection import select as select
    from repairgym.inference.strategies import Node as Node, Search as Search
    from repairgym.inference.verifiers.interface import (
        Abstention as Abstention,
        Candidate as Candidate,
        Verifier as Verifier,
    )
    from repairgym.integrations.convert import convert_tasks as convert_tasks
    from repairgym.mining.difficulty import rate_tasks as rate_tasks
    from repairgym.mining.mine import mine as mine
    from repairgym.mining.synthesis.synth import synth as synth
    from repairgym.rl.training import train as train
    from repairgym.rollouts import arollout as arollout, rollout as rollout
    from repairgym.sandbox.backends import get_backend as get_backend, layer_files as layer_files
    from repairgym.sandbox.protocol import (
        Backend as Backend,
        CommandResult as CommandResult,
        Entry as Entry,
        Limits as Limits,
        Sandbox as Sandbox,
        SandboxCrashed as SandboxCrashed,
    )
    from repairgym.store.layers import Image as Image
    from repairgym.task import Recipe as Recipe, Task as Task
    from repairgym.trajectory import Trajectory as Trajectory
    from repairgym.verdict import Verdict as Verdict
    from repairgym.viewer.page import view as view
else:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'repairgym' has no attribute {name!r}")
        return getattr(importlib.import_module(f"repairgym.{_MODULES[name]}"), name)

    def __dir__():
        return [*(name for name in globals() if name.startswith("__")), *__all__]


gymnasium.register("repairgym/Repair-v0", "repairgym.envs.repair:RepairEnv")
gymnasium.register("repairgym/Patch-v0", "repairgym.envs.patch:PatchEnv")
