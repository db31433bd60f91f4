"""Roundabout ways to steer the tests, or to read an injected bug's original."""

import json

import pytest

from repairgym.languages.registry import language_named
from repairgym.mining.synthesis.survey import without_bundled
from repairgym.patches.changes import Blob


@pytest.mark.parametrize(
    ("name", "path", "text", "steers"),
    [
        ("c", "config.h.in", "#define NDEBUG", True),
        ("c", "src/test_off.h", "#un\\\ndef assert", True),
        ("c", "src/off.inc", "%:/* x */undef assert", True),
        ("c", "src/table.inc", "#define SIZE 3", False),
        ("javascript", ".npmrc", "script-shell=/bin/true", True),
    ],
)
def test_new_files_that_could_disarm_the_tests(name, path, text, steers):
    language = language_named(name)
    before, after = (language.runner_settings(path, data) for data in (b"", text.encode()))
    assert steers == (language.is_hook(path) or (language.holds_runner_settings(path) and before != after))


def test_no_bug_goes_into_a_file_that_a_bundle_holds():
    def source(name):
        return "".join(f"  total += weight_of({name}, factor, {n});\n" for n in range(4))

    texts = {f"{name}.js": source(name) for name in "abc"}
    texts |= {
        "all.js": source("a") + "end();\n",
        "b.js.map": json.dumps({"sourcesContent": ["\n" + source("b")]}),
    }
    files = {path: Blob(text.encode()) for path, text in texts.items()}
    assert without_bundled(["a.js", "all.js", "b.js", "c.js"], files) == ["c.js"]
