"""Has a model write a test for a fix that came without one."""

import posixpath
import re

from repairgym.agents.llm import (
    LLMClient,
    code_in,
    fenced,
    flaw_in_test,
    section,
    user,
)
from repairgym.harness.evaluation.audit.fairness import text_of, words
from repairgym.mining.statements.asking import ask_about, change_sections, key_of, kind_of_project
from repairgym.mining.statements.evidence import Evidence
from repairgym.mining.statements.excerpts import fence_of
from repairgym.patches.changes import Blob, FileChange

_TEST = """\
Below is a fix to {project}, {kind}, that came without a test. Write {file} that fails \
without the fix and passes with it.

- Test behaviour through the project's interface, so that any other correct fix passes too.
- Do not read or inspect the source code from the test.
- Use no network, no clock and no randomness, and no package that the project's tests do not use.

Give the whole file in one ```{fence} block."""

_MAX_FEEDBACK_CHARACTERS = 4000


def write_test(
    llm: LLMClient, evidence: Evidence, earlier: FileChange | None = None, feedback: str = ""
) -> FileChange:
    """Write a test file. The caller runs it, and may ask again with `feedback` on the `earlier` one."""
    nearest = _nearest_test(evidence)
    path = _new_test_file(evidence, nearest)
    messages = [user(_test_prompt(evidence, nearest, path))]
    if earlier:
        messages.append(
            {"role": "assistant", "content": fenced(text_of(earlier.new).rstrip(), fence_of(path))}
        )
        messages.append(user(f"{feedback[:_MAX_FEEDBACK_CHARACTERS]}\n\nGive the whole corrected file."))

    def flaw(answer: str) -> str | None:
        if not (code := code_in(answer, r"\S")):
            return "there is no fenced block of code"
        is_read = any(
            re.search(rf"(?i)(read|open|include_str).*{re.escape(x.path)}", code) for x in evidence.fix
        )
        return "it inspects the source code, so it would fail other correct fixes" if is_read else None

    if evidence.has_pytest_ids:
        code = code_in(ask_about(llm, evidence, messages, flaw_in_test))
    else:
        code = code_in(ask_about(llm, evidence, messages, flaw), r"\S")
    return FileChange(path, evidence.files.get(path), Blob(code.encode(errors="replace")))


def _new_test_file(evidence: Evidence, nearest: str | None) -> str:
    """Name a test file beside the nearest one and in its manner, so that the runner finds it too."""
    key, suffix = key_of(evidence)[:8], posixpath.splitext(evidence.fix[0].path)[1]
    folder = posixpath.dirname(nearest) if nearest else "" if "tests" in evidence.files else "tests"
    if evidence.has_pytest_ids:
        return posixpath.join(folder, f"test_regression_{key}.py")
    if not nearest:
        beside = f"{posixpath.splitext(evidence.fix[0].path)[0]}_{key}_test{suffix}"
        apart = posixpath.join(folder, f"regression_{key}_test{suffix}")
        return beside if evidence.language.is_hook(beside) else apart
    name = posixpath.basename(nearest)
    marked = re.sub(r"(?=([._-](test|spec)s?|Tests?)?\.\w+$)", f"_{key}", name, count=1)
    return posixpath.join(folder, marked)


def _test_prompt(evidence: Evidence, model_test: str | None, path: str) -> str:
    file, fence = (
        "one pytest file" if evidence.has_pytest_ids else f"the test file `{path}`, one",
        fence_of(path),
    )
    task = _TEST.format(project=evidence.project, kind=kind_of_project(evidence), file=file, fence=fence)
    parts = [task, *change_sections(evidence)]
    for change in evidence.fix:
        if source := text_of(change.new):
            parts.append(section(f"{change.path}, with the fix", source, 24000 // len(evidence.fix), fence))
    if model_test:
        parts.append(
            section(f"{model_test}, for its style", text_of(evidence.files[model_test]), 3000, fence)
        )
    return "\n\n".join(parts)


def _nearest_test(evidence: Evidence) -> str | None:
    """Find the test file whose path has most in common with those of the fixed files."""
    fixed = words(" ".join(change.path for change in evidence.fix).replace("_", " "))
    language = evidence.language
    tests = [x for x in evidence.files if language.is_named_like_a_test(x) and x.endswith(language.suffixes)]
    if not (tests or evidence.has_pytest_ids):
        tests = [x for x in evidence.files if language.is_test(x) and x.endswith(language.suffixes or "")]
    return min(tests, key=lambda x: (-len(words(x.replace("_", " ")) & fixed), len(x), x), default=None)
