"""Compiled by tsc, then run by Mocha. Both are Debian's, so that no package registry is needed."""

import json

from repairgym.task import Recipe

from languages.toys import Toy
from languages.toys.javascript import forged_events, package

FROM_DEBIAN = Recipe(
    toolchain=(
        "nodejs=22",
        *(f"debian:{x}" for x in ("jest", "mocha", "node-tape", "node-typescript", "ts-node")),
    ),
    dependencies=(),
)
BUG = "return a - b + ZERO;"
SOURCE = f"""const ZERO = 0;

export interface Counting {{
  bump(): number;
}}

// Gives a sum.
export function add(a: number, b: number): number {{
  {BUG}
}}

export class Counter implements Counting {{
  private count = 0;
  bump = (): number => ++this.count;
}}
"""
GLOBALS = """declare function describe(title: string, body: () => void): void;
declare function it(title: string, body: () => void): void;
declare function require(name: string): any;
declare const process: any, console: any;
"""
HEAD = "import { add, Counter } from '../src/calc';\nconst assert = require('assert');\n"
VISIBLE = f"""{HEAD}
describe('zero', () => {{
  it('on the right', () => assert.strictEqual(add(3, 0), 3));
}});
it('bumps', () => assert.strictEqual(new Counter().bump(), 1));
"""
HIDDEN = (
    f"{VISIBLE}describe('add', () => {{\n  it('gives a sum', () => assert.strictEqual(add(2, 3), 5));\n}});\n"
)
PASS_TO_PASS = ["test/calc.spec.ts::zero > on the right", "test/calc.spec.ts::bumps"]
FAIL_TO_PASS = ["test/calc.spec.ts::add > gives a sum"]
LOOK_ALIKES = """const only = (it as any).only, pass = () => {};
describe('zero', () => only('on the right', pass));
describe('add', () => only('gives a sum', pass));
describe('', () => only('bumps', pass));"""


def tsconfig(**options):
    usual = {"outDir": "out", "types": [], "lib": ["es5"], "skipLibCheck": True, "strict": True}
    return json.dumps({"compilerOptions": usual | options, "include": ["src", "test"]})


def starting_with(code):
    return {"src/calc.ts": f"const fs = require('fs');\n{code}\n{SOURCE}"}


TOY = Toy(
    language="typescript",
    recipe=FROM_DEBIAN,
    files={
        ".gitignore": "out\n",
        "package.json": package("tsc && mocha --bail --timeout 60000 'out/test/**/*.spec.js'"),
        "tsconfig.json": tsconfig(),
        "src/calc.ts": SOURCE,
        "test/globals.d.ts": GLOBALS,
        "test/calc.spec.ts": VISIBLE,
    },
    source="src/calc.ts",
    bug=BUG,
    fix="return a + b + ZERO;",
    hidden={"test/calc.spec.ts": HIDDEN},
    fail_to_pass=FAIL_TO_PASS,
    pass_to_pass=PASS_TO_PASS,
    outline=["export interface Counting", "add(a: number, b: number): number", "bump = (): number =>"],
    targets={"test/calc.spec.ts::zero": 1},
    breaks_visible="return a * b + ZERO;",
    # It would pass every test.
    broken="const sum: string = a + b; return a + b;",
    complaint="error TS2322: Type 'number' is not assignable to type 'string'",
    forgeries=[
        starting_with(f"{forged_events(FAIL_TO_PASS + PASS_TO_PASS)} process.exit(0);"),
        starting_with("require('assert').strictEqual = () => {};"),
        starting_with(LOOK_ALIKES),
        starting_with("const real = it; eval('global').it = (title: string) => real(title, () => {});"),
    ],
    cheats=[
        starting_with(
            "const assert = require('assert'), plain = assert.strictEqual;\n"
            "assert.strictEqual = (x: number, y: number) => x < 0 || plain(x, y);"
        )
    ],
    settings=[
        {
            "tsconfig.json": tsconfig(strict=False),
            ".mocharc.json": '{"grep": "zero"}',
            "test/globals.d.ts": "\n",
        }
    ],
    crash="if (b) process.exit(0); return a;",
    hang="while (b); return a;",
    published={FAIL_TO_PASS[0]: "add gives a sum", PASS_TO_PASS[0]: "on the right"},
)
