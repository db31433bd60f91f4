"""Describes C and C++: their grammars, their build plans, and the settings that steer their tests."""

import datetime
import difflib
import posixpath
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from repairgym.languages.cfamily import project
from repairgym.languages.cfamily.project import BUILD, JOBS, PRELOAD
from repairgym.languages.cfamily.runner import Automake, CTest, PlainMake
from repairgym.languages.documents import read_text
from repairgym.languages.grammar import Grammar, text_of
from repairgym.languages.interface import COMPILERS, TOOLCHAIN, BuildPlan, Language
from repairgym.languages.runner import TestRunner
from repairgym.patches.changes import Tree
from repairgym.task import Recipe

if TYPE_CHECKING:
    from tree_sitter import Node


# Grammars


_WRAPPERS = ("reference_declarator", "parenthesized_declarator", "attributed_declarator")
_TYPES = frozenset({"struct_specifier", "union_specifier", "enum_specifier"})
_TEXTS = frozenset({"string_literal", "char_literal", "system_lib_string", "preproc_arg"})


def _name(node: "Node", source: bytes) -> str:
    if node.type in ("function_definition", "type_definition"):
        return _dotted(text_of(_declared(node), source))
    if node.type != "preproc_function_def" and not node.child_by_field_name("body"):
        return ""  # It only mentions the type.
    if node.parent and node.parent.type == "type_definition":
        return ""
    return _dotted(text_of(node.child_by_field_name("name"), source))


def _declared(node: "Node") -> "Node":
    """Find the name at the bottom of a declarator."""
    while node.type != "operator_cast":
        inner = node.child_by_field_name("declarator")
        if not inner and node.type in _WRAPPERS:
            inner = next((x for x in node.named_children if x.type != "comment"), None)
        if not inner:
            break
        node = inner
    return node


def _dotted(name: str) -> str:
    scope, operator, rest = name[:500].partition("operator")
    for _ in range(scope.count("<")):
        scope = re.sub(r"<[^<>]*>", "", scope)
    rest = rest if rest.startswith("()") else rest.partition("(")[0]
    return " ".join(f"{scope}{operator}{rest}".replace("::", ".").split()).lstrip(".")


_C = Grammar(
    module="tree_sitter_c",
    definitions=_TYPES | {"function_definition", "type_definition", "preproc_function_def"},
    comments=frozenset({"comment"}),
    verbatim=_TEXTS,
    name_of=_name,
)
_CPP = Grammar(
    module="tree_sitter_cpp",
    definitions=_C.definitions | {"class_specifier", "namespace_definition"},
    comments=_C.comments,
    verbatim=_TEXTS | {"raw_string_literal"},
    decorated=frozenset({"template_declaration"}),
    name_of=_name,
)


# Runner settings


_GENERATORS = {"configure", "config.status", "test-driver", "tap-driver.sh", "ltmain.sh", "CMakePresets.json"}
_GENERATORS |= {"compile", "depcomp", "missing", "config.guess", "config.sub"}
_ASSERTING_HEADERS = {"assert.h", "cassert", "gtest.h", "gmock.h", "cmocka.h", "unity.h"}
_SOURCE = re.compile(r"(?!-)(\$[({]\w+[)}]|[\w./+-])+\.(c|cc|cpp|cxx|h|hh|hpp|hxx|inl|ipp|l?o)")
_NAMES_A_TEST = re.compile(r"(?<![a-z])(unit|self|run|g)?test|Test|TEST")
_SYSTEM_LIBRARY = re.compile(r"(-l)?(m|dl|rt|pthread)|Threads::Threads")
_CMAKE_TOKEN = re.compile(
    r'#\[(=*)\[.*?(?:\]\1\]|\Z)|#[^\n]*|\[(=*)\[.*?(?:\]\2\]|\Z)|"(?:[^"\\]|\\.)*+"?|[()]'
    r'|(?:[^\s()#"\\]|\\.|"(?:[^"\\]|\\.)*+"?)++|\S',
    re.DOTALL,
)
_SCOPES = {"PRIVATE", "PUBLIC", "INTERFACE"}
_HARMLESS_COMMAND = re.compile(
    r"install|source_group|check_(include_files?(_cxx)?|(cxx_)?(symbol|function)_exists)"
)
_HARMLESS_CALL = re.compile(
    r"include Check(Include|Symbol|CXXSymbol|Function)\w+|find_package Threads( REQUIRED)?"
)
_ASSIGNMENT = re.compile(r" *([\w.]+) *([:+?]?=)(.*)", re.DOTALL)
_AUTOCONF_CHECK = re.compile(r"AC_CHECK_(FUNCS|HEADERS|DECLS)(_ONCE)?\(\[?[\w./, ]*\]?\)")
_COMMENT = re.compile(rb"/\*.*?(?:\*/|\Z)", re.DOTALL)
_AGAINST_ASSERTS = re.compile(
    rb"\b__assert_fail\b|(?:#|%:)[ \t]*(?:define|undef)[ \t]+"
    rb"(?:NDEBUG|assert|main|(?:TEST_ASSERT|GTEST|EXPECT)_\w+"
    rb"|ASSERT_(?:EQ|NE|[LG][TE]|TRUE|FALSE|STREQ|NEAR|THAT|THROW))\b"
)


def _is_makefile(path: str) -> bool:
    return posixpath.basename(path) in (*project.MAKEFILES, "Makefile.in") or path.endswith((".am", ".mk"))


def is_build_file(path: str) -> bool:
    is_autoconf = path.endswith((".m4", "configure.ac", "configure.in"))
    return (
        project.is_cmake(path) or _is_makefile(path) or is_autoconf or posixpath.basename(path) in _GENERATORS
    )


def settings_of(path: str, data: bytes) -> object:
    """Extract the part of a file that steers the tests.

    A build file is a program that can do anything, so all of it counts but what is known to be harmless:
    comments, the project's own sources in a list, system libraries, and checks for headers and functions.
    """
    if not is_build_file(path):
        # A new header of such a name could be found before the real one.
        shadows = bool(data) and posixpath.basename(path) in _ASSERTING_HEADERS
        joined = re.sub(rb"\\\r?\n", b"", data)
        found = _AGAINST_ASSERTS.findall(b"\n".join([joined, _COMMENT.sub(b" ", joined)]))
        # A macro reaches no test from a file that is compiled on its own.
        is_header = not path.endswith((".c", ".cc", ".cpp", ".cxx"))
        return shadows, {b" ".join(each.split()) for each in found if is_header or each == b"__assert_fail"}
    text = data.decode(errors="surrogateescape").replace("\r\n", "\n")
    if project.is_cmake(path):
        return [kept for command in _commands(text) if (kept := _steering(command))]
    if _is_makefile(path):
        return list(_make_lines(text))
    lines = (line.strip() for line in text.split("\n"))
    return [line for line in lines if line and not _AUTOCONF_CHECK.fullmatch(line)]


def _is_own_source(word: str) -> bool:
    return bool(_SOURCE.fullmatch(word.strip('"'))) and not _NAMES_A_TEST.search(word)


def _commands(text: str) -> Iterator[list[str]]:
    """Yield each CMake command's name and arguments."""
    command, depth = list[str](), 0
    for token in (found[0] for found in _CMAKE_TOKEN.finditer(text) if found[0][0] != "#"):
        depth += (token == "(") - (token == ")")
        if token == ")" and not depth:
            yield command
            command = []
        elif token != "(" or depth != 1:
            command.append(token if command else token.lower())
    yield command


def _steering(command: list[str]) -> list[str]:
    if not command or _HARMLESS_COMMAND.fullmatch(command[0]) or _HARMLESS_CALL.fullmatch(" ".join(command)):
        return []
    name, named = command[0], 3 if command[:2] == ["list", "APPEND"] else 2
    head, rest = command[:named], command[named:]
    if name in ("target_sources", "target_link_libraries"):
        is_harmless = _is_own_source if name == "target_sources" else _SYSTEM_LIBRARY.fullmatch
        kept = [word for word in rest if not is_harmless(word)]
        return [] if _SCOPES.issuperset(kept) else head + kept
    is_list = (name == "set" or named == 3) and not re.search(r"^(CMAKE|CTEST)_|FLAGS", head[-1])
    if is_list or name in ("add_library", "add_executable"):
        kept = [word for word in rest if not _is_own_source(word)]
        return [] if named == 3 and not kept else head + kept
    return command


def _make_lines(text: str) -> Iterator[str]:
    for line in text.replace("\\\n", " ").split("\n"):
        if (found := _ASSIGNMENT.fullmatch(line)) and not re.search(
            "TEST|LOG_|FLAGS|SHELL|^(CC|CXX)$", found[1]
        ):
            kept = [x for x in found[3].split() if not (_is_own_source(x) or _SYSTEM_LIBRARY.fullmatch(x))]
            if kept or found[2] != "+=":
                yield " ".join([found[1], found[2], *kept])
        elif line.strip() and not line.lstrip(" ").startswith("#"):
            yield line.rstrip()


def _with_registered(before: bytes, fixed: bytes, tests: Iterable[str]) -> bytes:
    """Give `before` with those edits of `fixed` that name one of the files `tests`."""
    stems = "|".join(re.escape(project.stem(path)) for path in tests)
    named = re.compile(rf"(?<![^\W_])({stems})(?![^\W_])")
    old, new = before.splitlines(keepends=True), fixed.splitlines(keepends=True)
    lines: list[bytes] = []
    for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        edit = new[new_start:new_end]
        words = re.findall(r"[^\s()]+", b"".join(edit).decode(errors="surrogateescape"))
        names_a_test = stems and any(named.search(word) and not _is_own_source(word) for word in words)
        lines += edit if names_a_test else old[start:end]
    return b"".join(lines)


# Recipes and build plans


_TOOLS = {
    # CMake 4 refuses projects that ask for less than 3.5.
    "cmake": ("cmake=3.31", "ninja=1.12", "pkg-config"),
    "autotools": ("autoconf", "automake", "libtool", "pkg-config"),
}
_PACKAGES = {
    "bison": "bison",
    "boost": "libboost-devel",
    "bzip2": "bzip2",
    "curl": "libcurl",
    "doctest": "doctest",
    "eigen3": "eigen",
    "expat": "expat",
    "flex": "flex",
    "gtest": "gmock=1.14",
    "openssl": "openssl",
    "png": "libpng",
    "python": "python",
    "python3": "python",
    "pythoninterp": "python",
    "sqlite3": "libsqlite",
    "zlib": "zlib",
}
"""conda-forge's package for each name in `find_package`. Later builds of GoogleTest need a later GCC."""
_FLAGS = "-g1 -w -fcommon"
"""Asserts stay, and no -Werror stops code that is older than the compiler. -g1 tells where main is."""
_REQUIRED = re.compile(r"(?im)^\s*find_package\s*\(\s*(\w+)[^)]*\bREQUIRED\b")
_OPTION = re.compile(r"(?im)^\s*option\s*\(\s*((?:\w+_)?(?:BUILD_?|ENABLE_?|UNIT_?|WITH_)?TEST(?:S|ING)?)\s")
_SPECIAL_TESTS = re.compile(
    r"(?i)fuzz|cuda|gpu|valgrind|perf|bench|long|slow|stress|integration|network|online|extra|dev|cover"
    r"|install|(?<![a-z])(no|skip|disable|without)_"
)
_VERSION_FROM_GIT = (
    "git init -q && git -c user.name=repairgym -c user.email=repairgym@localhost commit -q --allow-empty -m ."
)
_LEFT_OUT = r"bin/(ccmake|cpack|cmake-gui)|share/cmake-[\d.]+/Help|share/terminfo"
_ENV = {
    "CC": "gcc",
    "CXX": "g++",
    "CMAKE_PREFIX_PATH": TOOLCHAIN,
    "PKG_CONFIG_PATH": f"{TOOLCHAIN}/lib/pkgconfig:{TOOLCHAIN}/share/pkgconfig",
    "C_INCLUDE_PATH": f"{TOOLCHAIN}/include",
    "CPLUS_INCLUDE_PATH": f"{TOOLCHAIN}/include",
    "LIBRARY_PATH": f"{TOOLCHAIN}/lib",
    "LDFLAGS": f"-Wl,-rpath,{TOOLCHAIN}/lib",
}
# conda-forge's libtool looks for sed and grep in /usr/bin, and its binutils have longer names.
_PREPARE = f"""
mkdir -p /usr/local/bin /usr/local/lib
for tool in /bin/*; do [ -e "/usr$tool" ] || [ -L "/usr$tool" ] || ln -s "$tool" "/usr$tool"; done
for tool in addr2line as c++filt ld nm objcopy objdump ranlib readelf size strings strip; do
  for file in /opt/compilers/bin/*-linux-gnu-$tool; do
    [ ! -e "$file" ] || ln -sf "$file" /usr/local/bin/$tool
  done
done
gcc -shared -fPIC -o {PRELOAD} -x c - -ldl <<'END'
"""
_LIBRARIES = f"$(ninja -C {BUILD} -t targets all | sed -nE 's/: [A-Z]+_[A-Z]+_LIBRARY_LINKER.*//p')"


def _is_own_build_file(path: str) -> bool:
    return not re.search(r"(?i)(?<![^/])(docs?|examples?|bench\w*|fuzz\w*|third.?party|vendor)/", path)


def _cmake_command(files: Tree) -> str:
    options = _OPTION.findall(read_text(files, "CMakeLists.txt"))
    switches = dict.fromkeys(["BUILD_TESTING", *(x for x in options if not _SPECIAL_TESTS.search(x))], "ON")
    settings = {"CMAKE_BUILD_TYPE": "Debug", "CMAKE_C_FLAGS_DEBUG": _FLAGS, "CMAKE_CXX_FLAGS_DEBUG": _FLAGS}
    definitions = (f"-D{name}={value}" for name, value in (settings | switches).items())
    return shlex.join(["cmake", "-S", ".", "-B", BUILD, "-G", "Ninja", *definitions])


def _warm(files: Tree) -> str:
    make = f"make -k -j {JOBS}"
    if (system := project.system_of(files)) == "cmake":
        ninja = f"ninja -C {BUILD} -k 0 -j {JOBS}"
        if project.lives_in_headers(files):
            ninja = f'libraries={_LIBRARIES}\n[ -z "$libraries" ] || {ninja} $libraries'
        return f"cmake -DFETCHCONTENT_FULLY_DISCONNECTED=ON {BUILD}\n{ninja}"
    if system == "autotools":
        # With those two, neither of Automake's harnesses runs a test.
        return f"cd {BUILD}\n{make}\n{make} check TEST_LOGS= TESTS_ENVIRONMENT=true"
    return make


_RUNNERS: dict[str | None, type[CTest | Automake]] = {"cmake": CTest, "autotools": Automake}


class _CFamily(Language):
    """C and C++ differ only in their grammars, and a project of either may hold files of both."""

    suffixes = project.SOURCES + project.HEADERS
    builds_by_time = True
    needs_submodules = True
    build_products = (
        *("*.o", "*.a", "*.so", "*.so.*", "*.lo", "*.la", "*.gch", "*.gcda", "*.gcno", "a.out", "*~"),
        *("*.orig", "*.rej", "/build/", "CMakeFiles/", "CMakeCache.txt", "compile_commands.json"),
        *("Makefile.in", "configure", "aclocal.m4", "autom4te.cache/", "config.log", "config.status"),
        *(".deps/", ".libs/", "*.trs"),
    )

    def _name_for(self, files: Tree) -> str | None:
        """Give `c`, `cpp` or None. Many a project in another language has a makefile and a little C."""
        c, cpp, python = (
            len(project.own_files(files, kind)) for kind in (project.C_SOURCES, project.CPP_SOURCES, (".py",))
        )
        if c + cpp + len(project.own_files(files, project.HEADERS)) <= python or not project.system_of(files):
            return None
        return "c" if c > cpp or not any(path.endswith(project.CPP_SOURCES) for path in files) else "cpp"

    def recognises(self, files: Tree) -> bool:
        return self._name_for(files) == self.name

    def infer_recipe(self, given: Recipe, files: Tree, date: datetime.date) -> Recipe:
        system = project.system_of(files)
        tools, install = _TOOLS.get(system or "", ()), list[str]()
        if system == "cmake":
            texts = (read_text(files, x) for x in files if project.is_cmake(x) and _is_own_build_file(x))
            required = {name.lower() for each in texts for name in _REQUIRED.findall(each)}
            tools += tuple(sorted({_PACKAGES[name] for name in required & _PACKAGES.keys()}))
            install.append(_cmake_command(files))
        elif system == "autotools":
            if "m4_esyscmd" in read_text(files, "configure.ac"):
                install.append(_VERSION_FROM_GIT)
            flags = f"CFLAGS='{_FLAGS}' CXXFLAGS='{_FLAGS}'"
            install += [
                "autoreconf -fi",
                f'mkdir {BUILD} && root=$PWD && cd {BUILD} && "$root"/configure {flags}',
            ]
        elif "configure" in files:
            install.append("./configure")
        return self.filled(given, Recipe(toolchain=(*tools, *COMPILERS), date=date, install=tuple(install)))

    def build_plan(self, recipe: Recipe, files: Tree) -> BuildPlan:
        prepare = f"{_PREPARE}{project.in_sandbox_file('note_return.c')}END"
        return BuildPlan(env=_ENV, left_out=_LEFT_OUT, prepare=prepare, warm=_warm(files))

    def runner(self, recipe: Recipe, files: Tree) -> TestRunner:
        """Choose by the build system. A published image lacks what our scripts need, and gets plain make."""
        runner = _RUNNERS.get(project.system_of(files)) if recipe.toolchain else None
        return (runner or PlainMake)(recipe, files)

    def is_named_like_a_test(self, path: str) -> bool:
        return project.is_named_like_a_test(path)

    def is_test(self, path: str) -> bool:
        return project.is_test(path)

    def protected_folders(self, files: Iterable[str], hidden_tests: Iterable[str]) -> tuple[str, ...]:
        return tuple({"test/", "tests/", *filter(None, map(project.test_folder, (*files, *hidden_tests)))})

    def holds_runner_settings(self, path: str) -> bool:
        """Count every file, since a header can include a file of any name."""
        return True

    def runner_settings(self, path: str, data: bytes) -> object:
        return settings_of(path, data)

    def with_registered(self, path: str, before: bytes, fixed: bytes, new_tests: Collection[str]) -> bytes:
        tests = [x for x in new_tests if not is_build_file(x)]
        return _with_registered(before, fixed, tests) if is_build_file(path) else before


class C(_CFamily):
    name = "c"
    grammars = dict.fromkeys(project.C_SOURCES, _C)


class Cpp(_CFamily):
    name = "cpp"
    grammars = dict.fromkeys(project.CPP_SOURCES + project.HEADERS, _CPP)
    """A `.h` file may be either language, and this grammar reads nearly all C."""
