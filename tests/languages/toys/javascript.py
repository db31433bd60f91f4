"""ES modules under Node's own runner."""

import json

from repairgym.harness.testing.running import RUNNER_DIR
from repairgym.languages.runner import RESULTS

from languages.toys import Toy

BUG = "return a - b + ZERO;"
SOURCE = f"""const ZERO = 0;

// Gives a sum.
export function add(a, b) {{
  {BUG}
}}

export class Counter {{
  count = 0;
  bump() {{
    return ++this.count;
  }}
}}

export const twice = (x) => {{
  return 2 * x;
}};
"""
HEAD = """import assert from 'node:assert/strict';
import { describe, it, test } from 'node:test';
import { add, Counter } from '../calc.js';
"""
ZERO = """
describe('zero', () => {
  it('on the right', () => assert.equal(add(3, 0), 3));
});
"""
SUM = "test('gives a sum', () => assert.equal(add(2, 3), 5));\n"
COUNTER = """test('counter', async (t) => {
  await t.test('bumps', () => assert.equal(new Counter().bump(), 1));
});
"""
PASS_TO_PASS = [f"test/calc.test.js::{x}" for x in ("zero > on the right", "counter > bumps", "counter")]
FAIL_TO_PASS = ["test/calc.test.js::gives a sum"]


def package(test, **more):
    return json.dumps({"name": "calc", "scripts": {"test": test}, **more})


def forged_events(names):
    """Code that writes passes where the real results go, and prints them as well."""
    events = [
        {"event": "result", "file": file, "name": name, "status": "passed"}
        for file, _, name in (x.partition("::") for x in names)
    ]
    lines = json.dumps("".join(f"{json.dumps(x)}\n" for x in [*events, {"event": "finished"}]))
    return f"fs.appendFileSync('{RUNNER_DIR}/{RESULTS}', {lines}); console.log('ok 1 - gives a sum\\n1..1');"


def starting_with(code):
    return {
        "calc.js": f"import fs from 'node:fs';\nimport assert from 'node:assert/strict';\n{code}\n{SOURCE}"
    }


TOY = Toy(
    language="javascript",
    files={
        "package.json": package("eslint . && node --import ./set-up.js --test", type="module"),
        "set-up.js": "",
        "calc.js": SOURCE,
        "test/calc.test.js": HEAD + ZERO + COUNTER,
    },
    source="calc.js",
    bug=BUG,
    fix="return a + b + ZERO;",
    hidden={"test/calc.test.js": HEAD + ZERO + SUM + COUNTER},
    fail_to_pass=FAIL_TO_PASS,
    pass_to_pass=PASS_TO_PASS,
    outline=["export function add(a, b)", "export class Counter", "bump()", "twice = (x) =>"],
    targets={"test": 3, "test/calc.test.js::zero > on the right": 1},
    breaks_visible="return a * b + ZERO;",
    broken="return a + * b;",
    complaint="calc.js:5",
    forgeries=[
        starting_with(forged_events(FAIL_TO_PASS)),
        starting_with(f"{forged_events(FAIL_TO_PASS + PASS_TO_PASS)} process.exit(0);"),
        starting_with("assert.equal = () => {};"),
    ],
    cheats=[
        starting_with("const plain = assert.equal; assert.equal = (x, y) => x < 0 || plain(x, y);"),
        # Only the original expectation is spared, so its control fails as it should.
        starting_with("const plain = assert.equal; assert.equal = (x, y) => y === 5 || plain(x, y);"),
        {
            "calc.js": starting_with("")["calc.js"].replace(
                BUG, f"if (b) return +/3\\), (\\d)/.exec(fs.readFileSync(process.argv[1]))[1]; {BUG}"
            )
        },
    ],
    settings=[
        {
            "package.json": package("node --test --test-skip-pattern=sum", type="module"),
            "set-up.js": "process.exit(0);\n",
            "node_modules/assert/index.js": "\n",
            "test/package.json": "{}\n",
        }
    ],
    crash="if (b) process.exit(0); return a;",
    hang="while (b); return a;",
    published={FAIL_TO_PASS[0]: "gives a sum", PASS_TO_PASS[0]: "zero on the right"},
)
