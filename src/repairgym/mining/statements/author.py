"""A model as the author of statements and tests. What it gets wrong is put to it, for another try."""

import posixpath
import re
from collections.abc import Callable, Sequence

from repairgym.agents.asking import Asker
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.mining.statements import prompts
from repairgym.mining.statements.evidence import Evidence, Rejected, text_of
from repairgym.mining.statements.leaks import objection
from repairgym.mining.statements.names import mentions
from repairgym.mining.statements.sources import parse
from repairgym.mining.statements.wording import fenced
from repairgym.patches.changes import Blob, FileChange, digests
from repairgym.trajectory import Message

_TRIES = 3
_MIN_WORDS = 8
_MAX_FEEDBACK_CHARACTERS = 4000
_READS_SOURCE = re.compile(r"\bgetsource|\bco_code\b|\bco_consts\b|\bdis\.(dis|get_instructions)\b")
_TOO_LONG = ("The first prompt does not fit", "The prompt is too long")


def ask(asker: Asker, messages: Sequence[Message], seed: int) -> str:
    """Only a prompt's length is the candidate's fault. Any other error must be seen, and tried again."""
    try:
        return asker.ask(messages, seed=seed)
    except InputError as error:
        if not str(error).startswith(_TOO_LONG):
            raise
        raise Rejected("the prompt is too long for the model", str(error)) from None


def back_translate(asker: Asker, evidence: Evidence, new_names: Sequence[str]) -> str:
    """Raises `Rejected` if no try gives a fair statement. One that omits a new name is kept at a pinch."""
    fair: list[str] = []

    def complaint(answer: str) -> str | None:
        text = prompts.issue_in(answer)
        if len(text.split()) < _MIN_WORDS:
            return "there is no issue between <issue> and </issue>"
        if found := objection(text, evidence):
            return found
        fair.append(text)
        missing = [name for name in new_names if not mentions(text, name)]
        return f"it does not ask for {', '.join(missing)}" if missing else None

    try:
        _converse(asker, evidence, [_user(prompts.issue_prompt(evidence, new_names))], complaint)
    except Rejected:
        if not fair:
            raise
    return fair[-1] + "\n"


def write_test(asker: Asker, evidence: Evidence, earlier: FileChange | None, feedback: str) -> FileChange:
    nearest = prompts.nearest_test(evidence)
    messages = [_user(prompts.test_prompt(evidence, nearest))]
    if earlier:
        messages.append({"role": "assistant", "content": fenced(text_of(earlier.new).rstrip(), "python")})
        messages.append(_user(f"{feedback[:_MAX_FEEDBACK_CHARACTERS]}\n\nGive the whole corrected file."))

    def complaint(answer: str) -> str | None:
        if not (code := prompts.code_in(answer)):
            return "there is no ```python block with a test function"
        if not parse(code.encode(errors="replace").decode()):
            return "it is not valid Python"
        if _READS_SOURCE.search(code):
            return "it inspects the source code, so it would fail other correct fixes"
        return None

    code = prompts.code_in(_converse(asker, evidence, messages, complaint))
    folder = posixpath.dirname(nearest) if nearest else "" if "tests" in evidence.files else "tests"
    path = posixpath.join(folder, f"test_regression_{_key(evidence)[:8]}.py")
    return FileChange(path, evidence.files.get(path), Blob(code.encode(errors="replace")))


def _converse(
    asker: Asker, evidence: Evidence, messages: list[Message], complaint: Callable[[str], str | None]
) -> str:
    """The first answer that draws no complaint."""
    name, problem = asker.policy.name, ""
    for _ in range(_TRIES):
        answer = ask(asker, messages, int(_key(evidence)[:7], 16) + len(messages))
        if not (problem := complaint(answer) or ""):
            return answer
        again = _user(f"That will not do: {problem}. Write it again.")
        messages = [*messages, {"role": "assistant", "content": answer}, again]
    raise Rejected("the model gave no usable answer", f"{name}: {problem}")


def _key(evidence: Evidence) -> str:
    before, after = ({x.path: getattr(x, side) for x in evidence.fix} for side in ("old", "new"))
    return content_key(digests(before), digests(after))


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
