import pytest

from repairgym.languages.registry import language_named
from repairgym.mining.candidates import FILTER, CandidateRejected, changed_lines, check_size, is_cosmetic
from repairgym.mining.layout import Layout, split_build_edits, split_inline_tests
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.diff import write_diff


def change(path, old, new):
    return FileChange(path, *(None if text is None else Blob(text.encode()) for text in (old, new)))


ROLES = {
    "go": {
        "source": ["a.go", "p/b.go"],
        "test": ["a_test.go", "p/testdata/a.md"],
        "data": ["p/table.txt"],
        "build": ["go.mod"],
        "other": ["go.sum", "README.markdown", "vendor/x/x.go", "examples/a/main.go", ".github/ci.yml"],
    },
    "rust": {"source": ["src/lib.rs"], "test": ["tests/a.rs"], "other": ["benches/b.rs", "Cargo.lock"]},
    "c": {
        "source": ["a.c", "a.h"],
        "test": ["tests/CMakeLists.txt"],
        "build": ["Makefile.am"],
        "other": ["fuzzing/a.c"],
    },
    "javascript": {
        "source": ["index.js", "lib/a.ts"],
        "test": ["test/a.js", "lib/a.test.js"],
        "other": ["dist/a.js", "lib/a.min.js", "package-lock.json", "HISTORY.md"],
    },
}


@pytest.mark.parametrize("language", ROLES)
def test_the_roles_of_paths(language):
    expected = {path: role for role, paths in ROLES[language].items() for path in paths}
    layout = Layout(expected, language_named(language))
    assert {path: layout.role(path) for path in expected} == expected


def test_comments_and_version_numbers_are_no_fix():
    assert is_cosmetic(change("a.go", "package a\n", "// Package a adds.\npackage a // Here.\n"))
    for path, line in {"a.go": 'const Version = "1.%d"', "a.h": "#define A_VERSION_MINOR %d"}.items():
        with pytest.raises(CandidateRejected, match="only a version number"):
            check_size([change(path, f"{line % 1}\n", f"{line % 2}\n")], FILTER)


def test_changed_lines_are_found_whatever_the_path_and_the_text():
    fix = [change("a b/c.sql", "same\n-- old\r\n", "same\n++ new"), change('é".bin', "\0", "\0\0")]
    assert changed_lines(write_diff(fix)) == ["--- old\r", "+++ new"]


def test_tests_inside_a_source_file_are_parted_from_its_fix():
    def source(value, *tests):
        functions = "".join(f"    #[test]\n    fn {name}() {{}}\n" for name in tests)
        return f"fn f() -> i32 {{ {value} }}\n\n#[cfg(test)]\nmod tests {{\n{functions}}}\n"

    rust, old = language_named("rust"), source(1, "a")
    assert split_inline_tests(change("src/a.rs", old, source(2, "a", "b")), rust) == (
        change("src/a.rs", old, source(2, "a")),
        change("src/a.rs", old, source(1, "a", "b")),
    )
    assert split_inline_tests(only_code := change("src/a.rs", old, source(2, "a")), rust) == (only_code, None)
    fix, tests = split_inline_tests(change("src/b.rs", None, old), rust)
    assert (fix.new.data.strip(), tests) == (b"fn f() -> i32 { 1 }", None)


def test_a_build_files_lines_go_with_the_files_that_they_list():
    lines = "project(a VERSION {})\n\nadd_library(a\n  a.c\n{})\n\nenable_testing()\n{}"
    old, test = lines.format(1, "", ""), "add_executable(sum tests/sum.c)\n"
    build = change("CMakeLists.txt", old, lines.format(2, "  b.c\n", test))
    assert split_build_edits([build], [change("b.c", None, "")], [change("tests/sum.c", None, "")]) == (
        [change("CMakeLists.txt", old, lines.format(1, "  b.c\n", ""))],
        [change("CMakeLists.txt", old, lines.format(1, "", test))],
    )
    assert split_build_edits([build], [change("b.c", "", " ")], []) == ([], [])


def test_a_package_that_is_all_compiled_code_has_sources():
    for source in ("src/lib.rs", "lib/fast.c"):
        layout = Layout([source, "tests/test_a.py"])
        assert (layout.has_source, layout.sources) == (True, [source])
        assert not Layout([source]).has_source
