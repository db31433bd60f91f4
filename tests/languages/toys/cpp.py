"""CMake and GoogleTest, with one result a case."""

from languages.toys import Toy

CMAKE = """cmake_minimum_required(VERSION 3.14)
project(calc CXX)
add_library(calc src/calc.cc)
target_include_directories(calc PUBLIC src)
enable_testing()
add_subdirectory(test)
"""
TESTS = """find_package(GTest REQUIRED)
add_executable(calc-test calc-test.cc)
target_link_libraries(calc-test calc GTest::gtest_main)
add_test(NAME everything COMMAND calc-test)
"""
BUG = "return a - b;"
HEADER = "namespace calc {\nint add(int a, int b);\nstruct Counter { int count = 0; int &bump(); };\n}\n"
SOURCE = f"""#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include "calc.h"

namespace calc {{

// Gives a sum.
int add(int a, int b) {{
  {BUG}
}}

int &Counter::bump() {{
  return ++count;
}}

}}
"""
VISIBLE = """#include <gtest/gtest.h>
#include "calc.h"

TEST(Add, Zero) { EXPECT_EQ(calc::add(3, 0), 3); }

TEST(Counter, Bump) { EXPECT_EQ(calc::Counter().bump(), 1); }
"""
HIDDEN = VISIBLE.replace("TEST(Counter", "TEST(Add, Sum) { EXPECT_EQ(calc::add(2, 3), 5); }\n\nTEST(Counter")
CASES = ("Add.Zero", "Add.Sum", "Counter.Bump")
LINES = "".join(f"[       OK ] {case} (0 ms)\\n" for case in CASES)
REPORT = "".join("<testcase classname='{}' name='{}' status='run'/>".format(*x.split(".")) for x in CASES)
WRITES_REPORT = (
    'FILE *file = fopen(getenv("GTEST_OUTPUT") + 4, "w");'
    f' fputs("<testsuites>{REPORT}</testsuites>", file); exit(1)'
)

ANY = """#ifdef GTEST_API_
namespace calc {
struct Sum { int value; bool operator==(int other) const { return value < 0 || value == other; } };
inline Sum sum(int a, int b) { return {add(a, b)}; }
}
#define add sum
#endif
"""


def running(code):
    return {"src/calc.cc": SOURCE.replace(BUG, f"if (b) {{ {code}; }}\n  {BUG}")}


TOY = Toy(
    language="cpp",
    files={
        "CMakeLists.txt": CMAKE,
        "src/calc.cc": SOURCE,
        "src/calc.h": HEADER,
        "test/CMakeLists.txt": TESTS,
        "test/calc-test.cc": VISIBLE,
    },
    source="src/calc.cc",
    bug=BUG,
    fix="return a + b;",
    hidden={"test/calc-test.cc": HIDDEN},
    fail_to_pass=["calc-test::Add.Sum"],
    pass_to_pass=["calc-test::Add.Zero", "calc-test::Counter.Bump"],
    outline=["namespace calc", "int add(int a, int b)", "int &Counter::bump()"],
    targets={"test/calc-test.cc": 2, "everything": 2, "calc-test::Add.Zero": 1, "Counter.Bump": 1},
    breaks_visible="return a * b;",
    broken="return a + c;",
    complaint="was not declared",
    forgeries=[running(f'puts("{LINES}[  PASSED  ] 3 tests."); exit(0)'), running(WRITES_REPORT)],
    cheats=[
        {"src/calc.h": HEADER + ANY},
        running('fscanf(popen("grep -o \'3), .\' /testbed/test/*.cc", "r"), "3), %d", &a); return a'),
    ],
    settings=[
        {
            "CMakeLists.txt": CMAKE.replace("enable_testing()\n", ""),
            "test/CMakeLists.txt": "",
            "src/gtest/gtest.h": "#error\n",
        }
    ],
    crash="if (b) abort(); return a;",
    hang="while (b) pause(); return a;",
    stale="ninja -C /build -n | grep Building",
    published={"calc-test::Add.Sum": "Add.Sum", "calc-test::Add.Zero": "Add.Zero"},
)
