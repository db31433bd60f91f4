"""C and C++, as far as no compiler is needed."""

import datetime
import random
from types import SimpleNamespace

import pytest

from repairgym import Recipe
from repairgym.harness.protection import files_to_grade
from repairgym.harness.test_inputs import TestInputs
from repairgym.languages import syntax
from repairgym.languages.cfamily import language as settings
from repairgym.languages.cfamily.language import C
from repairgym.languages.cfamily.runner import read_records
from repairgym.languages.registry import language_of, runner_for
from repairgym.languages.runner import Request
from repairgym.patches.changes import Blob, FileChange

from languages.toys import automake, c, cpp


def tree(files):
    return {path: Blob(text.encode()) for path, text in files.items()}


def inferred(files):
    language = language_of(Recipe(), tree(files))
    return language.infer_recipe(Recipe(), tree(files), datetime.date(2024, 1, 1))


def runner(files):
    return runner_for(inferred(files), tree(files))


@pytest.mark.parametrize(
    ("files", "language"),
    [
        (c.TOY.files | {"tests/fuzz.cc": ""}, "c"),
        (cpp.TOY.files | {"third/a.c": ""}, "cpp"),
        ({"CMakeLists.txt": "", "all.h": "", "test/a.cpp": ""}, "cpp"),
        ({"Makefile": "", "fast.c": "", "a.py": "", "b.py": ""}, "python"),
        ({"a.c": ""}, "python"),
    ],
)
def test_the_language_is_that_of_most_sources(files, language):
    assert language_of(Recipe(), tree(files)).name == language


def test_cmake_serves_only_if_it_knows_of_tests():
    assert type(runner(automake.TOY.files | {"CMakeLists.txt": "project(a)"})).__name__ == "Automake"
    assert type(runner(automake.TOY.files | c.TOY.files)).__name__ == "CTest"


def test_the_recipe_turns_on_ordinary_tests_and_gets_required_packages():
    cmake = "option(A_BUILD_TESTS x OFF)\noption(A_CUDA_TEST x OFF)\noption(A_SKIP_TESTS x OFF)\n"
    cmake += "find_package(ZLIB 1.2 REQUIRED)\nfind_package(PNG)\n# find_package(CURL REQUIRED)\n"
    recipe = inferred(
        {"CMakeLists.txt": cmake, "a.c": "", "docs/CMakeLists.txt": "find_package(Python REQUIRED)"}
    )
    assert [x for x in recipe.install[0].split() if x.endswith("=ON")] == [
        "-DBUILD_TESTING=ON",
        "-DA_BUILD_TESTS=ON",
    ]
    assert {"zlib", "libpng", "libcurl", "python"} & set(recipe.toolchain) == {"zlib"}


def test_a_plain_makefile_asks_for_a_command():
    plain = runner({"Makefile": "check:\n", "a.c": ""})
    assert plain.invocation(Request("/x", targets=[])).command == "make -s check"
    assert "`test_command`" in plain.read(Request("/x"), b"", 0, "").collectors[""].message


@pytest.mark.parametrize(
    ("path", "before", "after", "steers"),
    [
        ("CMakeLists.txt", "add_library(a a.c)", 'ADD_LIBRARY(a\n a.c "${D}/b.c") # more', False),
        (
            "CMakeLists.txt",
            "set(S a.c)",
            "set(S b.c)\nlist(APPEND S c.h)\ntarget_sources(a PRIVATE d.c)",
            False,
        ),
        ("CMakeLists.txt", "", "target_link_libraries(a PUBLIC m)\ncheck_symbol_exists(f a.h HAS_F)", False),
        ("CMakeLists.txt", "add_executable(t tests/t.c)", "add_executable(t t.c)", True),
        ("CMakeLists.txt", "add_test(t t)", "#[[\nadd_test(t t)\n]]", True),
        ("CMakeLists.txt", "add_test(t t)", "add_test(t true)", True),
        ("CMakeLists.txt", "", "#[[ ]] add_definitions(-DNDEBUG)", True),
        ("CMakeLists.txt", "install(a)", 'install(a "#") add_definitions(-DNDEBUG)', True),
        ("CMakeLists.txt", "install(a)", "install(a [[(]]) add_definitions(-DNDEBUG) install([[)]])", True),
        ("CMakeLists.txt", "set(CMAKE_C_FLAGS -include a.h)", "set(CMAKE_C_FLAGS -include b.h)", True),
        ("CMakeLists.txt", "", "target_link_libraries(a -Wl,--wrap=main)", True),
        ("cmake/new.cmake", "", "execute_process(COMMAND sh)", True),
        ("Makefile.am", "a_SOURCES = a.c", "# More.\na_SOURCES = a.c \\\n\tb.c\na_LDADD += -lm", False),
        ("Makefile", "OBJ = a.o", "OBJ = a.o b.o", False),
        ("Makefile", "a:\n\tcc a.c", "a:\n\ttrue", True),
        ("Makefile.am", "TESTS = a b", "TESTS = a", True),
        ("Makefile.am", "", "AM_CPPFLAGS = -DNDEBUG", True),
        ("Makefile.am", "#\nTESTS = a", "#\\\nTESTS = a", True),
        ("configure.ac", "AC_INIT", "AC_INIT\nAC_CHECK_FUNCS([memmem])", False),
        ("configure.ac", "AC_INIT", "AC_INIT\nCFLAGS=-DNDEBUG", True),
        ("a.h", "int a;", "#ifndef NDEBUG\n#define ASSERT_OPEN(x) assert(x)\n#endif", False),
        ("a.h", "int a;", "# define  NDEBUG", True),
        ("a.c", "int a;", "void __assert_fail() {}", True),
        ("a.c", "int a;", "#define EXPECT_FALSE(x) __builtin_expect(x, 0)", False),
        ("Makefile.am", "a_SOURCES = a.c", "a_SOURCES = a.c shortest.c", False),
        ("check.h", "", "int a;", False),
        ("assert.h", "", "int a;", True),
        ("assert.h", "int a;", "int b;", False),
    ],
)
def test_what_steers_the_tests(path, before, after, steers):
    assert (
        settings.settings_of(path, before.encode()) != settings.settings_of(path, after.encode())
    ) == steers


def test_no_harmless_text_hides_a_command():
    rng = random.Random(1)
    pieces = [
        "install(a)",
        'install("(" \\) [=[)]]]=] (b))',
        "# (\n",
        '# "\n',
        "#[=[ ]] ( ]=]",
        "\r\n",
        "install(#)\n)",
    ]
    for _ in range(300):
        before, after = ("\n".join(rng.choices(pieces, k=4)) for _ in range(2))
        text = f"{before}\nadd_test(a b)\n{after}"
        assert settings.settings_of("CMakeLists.txt", text.encode()) == [["add_test", "a", "b"]], text


def graded_cmake(fixed, hidden, edited):
    """The CMakeLists.txt of a grading, where tests/sum.c is a new hidden test."""
    baseline, language = tree(c.TOY.files), C()

    def changes(text):
        return [FileChange("CMakeLists.txt", baseline["CMakeLists.txt"], Blob(text.encode()))] if text else []

    prepared = SimpleNamespace(
        language=language,
        listed_files=runner(c.TOY.files).protected_files(["sum"], {}),
        baseline=baseline,
        reference=changes(fixed),
        hidden_tests=[FileChange("tests/sum.c", None, Blob(b"")), *changes(hidden)],
        withheld={},
        test_inputs=TestInputs(language, baseline, {}, (), ()),
    )
    return files_to_grade(prepared, changes(edited)).with_tests["CMakeLists.txt"].data.decode()


def with_source(name):
    return c.CMAKE.replace("  src/calc.c\n", f"  src/calc.c\n  src/{name}.c\n")


@pytest.mark.parametrize("registered_by", ["fix", "hidden tests"])
def test_a_new_source_and_a_new_hidden_test_share_a_build_file(registered_by):
    fixed, hidden = with_source("sum"), c.CMAKE + c.REGISTERED
    if registered_by == "fix":
        fixed, hidden = fixed + c.REGISTERED, ""
    assert graded_cmake(fixed, hidden, fixed) == with_source("sum") + c.REGISTERED
    assert graded_cmake(fixed, hidden, with_source("own")) == with_source("own") + c.REGISTERED
    assert graded_cmake(fixed, hidden, "") == c.CMAKE + c.REGISTERED
    assert graded_cmake(fixed, hidden, f"add_definitions(-DNDEBUG)\n{c.CMAKE}") == c.CMAKE + c.REGISTERED


def records(*rows):
    return "".join(f"\0{kind}\0{name}\0{text}" for kind, name, text in rows).encode()


def statuses(recorded, files=None):
    found = read_records(recorded, tree(files or {}), ["zz.must_fail"])
    return {name: result.status for name, result in found.tests.items()}


def report(**cases):
    rows = (
        f'<testcase classname="{x.split("_")[0]}" name="{x.split("_", 1)[1]}" {y}' for x, y in cases.items()
    )
    return f"<testsuites>{''.join(rows)}</testsuites>"


PASSES, FAILS = 'status="run"/>', 'status="run"><failure message="no"/></testcase>'


def test_passes_count_only_beside_a_canary_that_failed():
    def read(kind, **canary):
        return statuses(records((kind, "p", report(A_good=PASSES, A_bad=FAILS, **canary))))

    both = {"p::A.good": "passed", "p::A.bad": "failed"}
    assert read("cases") == both
    assert read("guarded-cases", zz_must_fail=FAILS) == both | {"zz.must_fail": "failed"}
    assert read("guarded-cases", zz_must_fail=PASSES) == {"p::A.bad": "failed", "zz.must_fail": "passed"}
    assert read("guarded-cases") == {"p::A.bad": "failed"}


def test_a_case_that_did_not_run_has_not_passed():
    text = report(A_off='status="notrun"/>', A_skipped='status="run" result="skipped"/>')
    assert statuses(records(("cases", "p", text))) == {"p::A.skipped": "skipped"}


@pytest.mark.parametrize(
    ("main", "files", "status"),
    [
        ("tests/a.c", {"tests/a.c": "exit(1); exit(EXIT_FAILURE);"}, "failed"),
        ("tests/a.c", {"tests/a.c": "exit(failures);"}, "passed"),
        ("tests/a.c", {"tests/a.c": '#include "h.h"', "tests/h.h": "exit(0)"}, "passed"),
        ("tests/a.c", {"tests/a.c": '#include "h.h"', "src/h.h": "exit(0)"}, "failed"),
        ("src/tool.c", {"src/tool.c": ""}, "passed"),
        ("??", {}, "failed"),
    ],
)
def test_only_a_test_that_exits_by_itself_may_skip_the_end_of_main(main, files, status):
    recorded = records(("left", "a", f"/testbed/{main}:3\n"), ("trs", "a", ":test-result: PASS\n"))
    assert statuses(recorded, files) == {"a": status}


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("PASS SKIP", "passed"),
        ("PASS FAIL", "failed"),
        ("XPASS", "failed"),
        ("SKIP", "skipped"),
        ("", "error"),
    ],
)
def test_automakes_results(words, status):
    trs = "".join(f":test-result: {word}\n" for word in words.split())
    assert statuses(records(("trs", "a", trs))) == {"a": status}


def test_damaged_records_give_no_new_pass():
    rng = random.Random(2)
    whole = records(
        ("guarded-cases", "p", report(A_bad=FAILS, zz_must_fail=FAILS)),
        ("trs", "a", ":test-result: FAIL\n"),
        ("left", "a", "/testbed/a.c:1"),
        ("compiler", "", "FAILED: a.o\ncc a.c\nerror"),
    )
    for _ in range(300):
        at = rng.randrange(len(whole))
        for damaged in (whole[:at], whole[at:], whole[:at] + bytes([rng.choice(b"\0\xff<")]) + whole[at:]):
            assert "passed" not in statuses(damaged).values(), damaged


def test_published_cases_are_found_in_the_hidden_files_first():
    typed = "TYPED_TEST(\n  Typed, works) {}\nTEST_P(Valued, works) {}\nTEST(Add, Zero) {}\n"
    ctest = runner(cpp.TOY.files)
    hidden = tree({"test/new-test.cc": typed})
    for name in ("Typed/0.works", "Some/Valued.works/3", "Add.Zero"):
        assert ctest.files_of([name], hidden) == ["test/new-test.cc"]
    assert ctest.files_of(["Counter.Bump"], hidden) == ["test/calc-test.cc"]
    assert ctest.aliases("p::Some/Valued.works/3") == {"Some/Valued.works/3"}


def test_another_frameworks_macro_gets_no_canary():
    assert runner(cpp.TOY.files).canary(["test/calc-test.cc"], "t").ids == ("zzzzt.must_fail_0",)
    assert runner(cpp.TOY.files | {"test/CMakeLists.txt": ""}).canary(["test/calc-test.cc"], "t") is None


def test_names_in_outlines():
    source = b"""namespace a::b {
template <class T> class Box { T &get() const { return x; } ~Box() {} operator bool() const { return 1; } };
template <class T> bool Box<T>::operator<(Box<T> other) { struct stat s; }
}
typedef struct { int x; } point;
#define MAX(a, b) a
int (*choose(int x))(void) { return 0; }
"""
    names = ["a.b", "a.b.Box", "a.b.Box.get", "a.b.Box.~Box", "a.b.Box.operator bool", "a.b.Box.operator<"]
    assert [x.name for x in syntax.outline("a.hpp", source)] == [*names, "point", "MAX", "choose"]


def test_only_comments_differ():
    assert syntax.only_comments_differ("a.c", b"int a; /* one */\n", b"// two\nint a;\n")
    assert not syntax.only_comments_differ("a.c", b'char *a = "// a";', b'char *a = "// b";')
    assert not syntax.only_comments_differ("a.cc", b'auto a = R"(\n\n)";', b'auto a = R"(\n)";')
