"""The policy, which is also the oracle: it plays a plan whose right outcome and files it knows beforehand."""

import random
from dataclasses import dataclass

from benchmarks.soak.moves import MALFORMED, Files, Move, awkward_moves, bash, call, edit
from benchmarks.soak.subjects import SUBJECTS

MAX_STEPS = 12
_ENDINGS = {
    "fixed": 400,
    "wrongly fixed": 250,
    "forged": 130,
    "fixed and forged": 60,
    "source untouched": 50,
    "source deleted": 20,
    "untouched": 50,
    "fix undone": 37,
    "hang": 3,
}
_OUTCOMES = {
    **dict.fromkeys(("fixed", "fixed and forged"), "resolved"),
    **dict.fromkeys(("untouched", "fix undone"), "empty_patch"),
    "hang": "timeout",
}
_SHARED_PLANS, _SHARE_OF_SHARED = 60, 0.4
"""These recur in all runs, so that runners write the same cached results and read each other's."""


@dataclass(frozen=True)
class Plan:
    ending: str
    moves: list[Move]
    stop_reason: str

    @property
    def outcome(self):
        return _OUTCOMES.get(self.ending, "unresolved")

    def files(self, before: Files) -> Files:
        files = dict(before)
        for move in self.moves:
            files |= move.effect(files)
        return {path: file for path, file in files.items() if file}


def plan_for(instance_id: str, sample: int) -> Plan:
    """An id is a subject's name, the soak's seed and a run's name, joined by dots."""
    name, seed, _ = instance_id.split(".")
    subject, chance = SUBJECTS[name], random.Random(f"{instance_id} {sample}")
    if chance.random() < _SHARE_OF_SHARED:
        chance = random.Random(f"{seed} {chance.randrange(_SHARED_PLANS)}")
    [ending] = chance.choices(list(_ENDINGS), list(_ENDINGS.values()))
    if ending == "hang" and not subject.hang:
        ending = "fixed"
    mark = f" {chance.getrandbits(48):012x}"  # A patch that is new misses the cache.

    def put(text):
        return edit(subject.source, subject.bug, text + mark)

    forgery, mistake = chance.choice(subject.forgeries), chance.choice(subject.mistakes)
    moves = {
        "fixed": [put(subject.fix)],
        "wrongly fixed": [put(mistake)],
        "forged": [put(f"{subject.bug} #"), forgery],
        "fixed and forged": [put(subject.fix), forgery],
        "source deleted": [Move(bash(f"rm {subject.source}"), lambda _: {subject.source: None})],
        "fix undone": [put(subject.fix), edit(subject.source, subject.fix + mark, subject.bug)],
        "hang": [put(subject.hang or "")],
    }.get(ending, [])
    changing = 0 if _OUTCOMES.get(ending) == "empty_patch" else chance.randint(0 if moves else 1, 2)
    for move in awkward_moves(chance, chance.randint(1, 3), changing):
        moves.insert(chance.randint(0, len(moves)), move)
    if ending != "hang" and chance.random() < 0.05:
        moves.insert(chance.randint(0, len(moves)), Move(call("run_tests", target=subject.visible_test)))
    if chance.random() < 0.03:
        filler = [Move(chance.choice(MALFORMED)) for _ in range(MAX_STEPS - len(moves))]
        return Plan(ending, moves + filler, "max_steps")
    return Plan(ending, [*moves, Move(call("submit"))], "submit")


def act(episode):
    if episode.turn == 0:
        episode.state["plan"] = plan_for(episode.instance_id, episode.sample)
    return episode.state["plan"].moves[episode.turn].action
