"""Mutations, and finding and removing tests, in the languages with braces."""

import random

import pytest

from repairgym.languages.braces.mutations import mutations
from repairgym.languages.braces.test_code import TestIndex, without_tests
from repairgym.languages.mutation import KINDS
from repairgym.languages.registry import language_named
from repairgym.languages.syntax import parse
from repairgym.patches.changes import Blob

FUNCTIONS = {
    "a.go": "package a\n\nfunc f(a, b int) int {\n%s\n}\n",
    "a.rs": "fn f(a: i32, b: i32) -> i32 {\n%s\n}\n",
    "A.java": "class A {\nint f(int a, int b) {\n%s\n}\n}\n",
    "a.c": "int f(int a, int b) {\n%s\n}\n",
    "a.cpp": "int A::f(int a, int b) {\n%s\n}\n",
    "a.js": "const f = (a, b) => {\n%s\n};\n",
    "a.ts": "function f(a: number, b: number): number {\n%s\n}\n",
}


def results(path, body, kind):
    before, after = FUNCTIONS[path].split("%s")
    source = f"{before}{body}{after}".encode()
    found = (x.applied_to(source).decode() for x in mutations(path, source) if x.kind == kind)
    return {text.removeprefix(before).removesuffix(after) for text in found}


@pytest.mark.parametrize("path", FUNCTIONS)
@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("operator", "return a+-b;", {"return a- -b;", "return a+b;"}),
        ("operator", "a += b;", {"a -= b;", "a = b;"}),
        ("operator", "return x.min(a);", {"return x.max(a);"}),
        ("boundary", "return a < b;", {"return a <= b;"}),
        ("boundary", "return a[b - 1];", {"return a[b];", "return a[b - 2];"}),
        ("condition", "return a && !b;", {"return a || !b;", "return a;", "return !b;", "return a && b;"}),
        ("guard", "g();\n\n// None.\nif (a) {\n  return;\n}\n\nh();", {"g();\n\nh();"}),
        ("guard", "if (a) {\n  g();\n}", {"g();"}),
        ("guard", "if (a) {\n  g();\n} else {\n  h();\n}", {"if (a) {\n  g();\n}"}),
        ("statement", "g(); // Why.\na = b;", {"g(); // Why.", "a = b;"}),
        ("statement", "return a.trim();", {"return a;"}),
        ("arguments", "return g(a, b, 1);", {"return g(b, a, 1);"}),
        ("boundary", "g();\nx.assertThat(a < b);", set()),
    ],
)
def test_the_slips(path, kind, body, expected):
    if path == "a.go":
        body, expected = body.replace(";", ""), {x.replace(";", "") for x in expected}
    assert results(path, body, kind) == expected


def test_tests_inside_a_source_and_code_that_does_not_parse_are_left_alone():
    source = b"fn f() { g(0..n) }\nfn broken() { a + b + }\n#[cfg(test)]\nmod t { fn h() { a + b } }\n"
    assert {x.text for x in mutations("a.rs", source)} == {b"..=", b"1"}


def program(rng, path):
    has_more = path not in ("a.go", "a.rs")

    def value(depth):
        if not depth:
            return rng.choice(["a", "b", "0", "1", "17", "true", '"é"', "x.y", "x[a]", "-a", "!b"])
        one, other, gap = value(depth - 1), value(rng.randrange(depth)), rng.choice(["", " "])
        forms = [
            f"{one}{gap}{rng.choice(['+', '*', '/', '%', '&&', '||', '|'])}{gap}{other}",
            f"({one}) - {other}",
        ]
        forms += [f"(({one}) {rng.choice(['==', '<=', '>=', '>>'])} ({other}))", f"x.max({one}, {other})"]
        return rng.choice([*forms, f"g({one}).trim()", *[f"({one} ? {other} : a)"] * has_more])

    def block(depth, indent):
        return "".join(f"{indent}{step(depth, indent)}\n" for _ in range(rng.randint(1, 3)))

    def step(depth, indent):
        if depth and rng.random() < 0.6:
            one, other = (f"{{\n{block(depth - 1, indent + '  ')}{indent}}}" for _ in range(2))
            test, loop = f"({value(1)})", "for" if path == "a.go" else "while"
            forms = [f"if {test} {one}", f"if (a) {one} else {other}", f"{loop} {test} {one}"]
            return rng.choice([*forms, f"if {test} {one} else if (b) {other}"])
        forms = [f"a = {value(2)};", f"a += {value(1)};", f"g({value(2)}); // Why.", f"return {value(2)};"]
        return rng.choice([*forms, "break;", "continue;", "return;", *["a++;"] * (path != "a.rs")])

    return (FUNCTIONS[path] % block(2, "  ")).replace("\n", rng.choice(["\n", "\r\n"])).encode()


@pytest.mark.parametrize("path", FUNCTIONS)
def test_every_mutant_parses_and_is_new(path):
    kinds = set()
    for seed in range(12):
        source = program(random.Random(seed), path)
        assert parse(path, source), source.decode()
        found = mutations(path, source)
        mutants = {x.applied_to(source) for x in found}
        assert len(mutants - {source}) == len(found)
        sample = random.Random(seed).sample(sorted(mutants), min(len(mutants), 40))
        assert [x.decode() for x in sample if not parse(path, x)] == []
        kinds |= {x.kind for x in found}
    assert kinds == set(KINDS)


def marked(text):
    """The file, and the file without its lines that start with a minus."""
    lines = text.splitlines(keepends=True)
    return "".join(x.removeprefix("-") for x in lines), "".join(x for x in lines if not x.startswith("-"))


GO = """package a

import (
-\t"strings"
\t"testing"
)
-
-// TestOne is about one.
-func TestOne(t *testing.T) {
-\tt.Log(strings.ToUpper("a"))
-}

func TestOneMore(t *testing.T) {}
"""
RUST = """fn one() {}

#[cfg(test)]
mod tests {
-    #[test]
-    #[should_panic]
-    fn one() {
-        super::one();
-    }
-
    #[test]
    fn two() {
        one();
    }
}
"""
JAVA = """class ATest {
    @Test
    void two() {}
-
-    @Test
-    void one() {}
}
"""
C = """-static int helper(void) { return 1; }
-
-static void test_one(void) {
-    assert(helper());
-}
-
static void test_two(void) {}

int main(void) {
-    RUN(test_one);
    RUN(test_two);
}
"""
GTEST = "TEST(B, One) {}\n-\n-TEST(A, One) {\n-  EXPECT_EQ(1, 2);\n-}\n"
CATCH = 'TEST_CASE("two") {\n}\n-\n-TEST_CASE("just one", "[a]") {\n-  CHECK(1);\n-}\n'
JS = """describe('b', () => {
  it('is one', () => {});
});
describe('a', () => {
  it('is', () => {});
-
-  it('is one', async () => {
-    await one();
-  });
});
"""


@pytest.mark.parametrize(
    ("language", "path", "test_id", "text"),
    [
        ("go", "p/a_test.go", "p::TestOne/case_1", GO),
        ("rust", "src/lib.rs", "src/lib.rs::tests::one", RUST),
        ("java", "src/test/java/ATest.java", "ATest::one", JAVA),
        ("c", "tests/a.c", "test_one", C),
        ("cpp", "tests/a.cpp", "A.One", GTEST),
        ("cpp", "tests/a.cpp", "just one", CATCH),
        ("javascript", "test/a.js", "test/a.js::a > is one", JS),
    ],
)
def test_a_test_is_found_by_its_id_and_goes_without_a_trace(language, path, test_id, text):
    whole, rest = marked(text)
    index = TestIndex({path: Blob(whole.encode())}, language_named(language))
    assert without_tests(path, whole.encode(), [index.named(test_id)], True).decode() == rest
    assert index.named("nothing_like_it") is None


def test_a_program_that_is_one_test_is_read_at_the_line_that_failed():
    source = b"static void first(void) {\n  assert(0);\n}\nint main() {\n  first();\n  assert(1);\n}\n"
    index = TestIndex({"tests/a.c": Blob(source)}, language_named("c"))
    places = index.places("a: /testbed/tests/a.c:2: first: Assertion failed\n../b.c:3\na.c:6")
    assert [index.at(*place).text.partition("\n")[0] for place in places] == [
        "static void first(void) {",
        "assert(1);",
    ]
