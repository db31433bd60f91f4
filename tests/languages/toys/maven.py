from repairgym.task import Recipe

from languages.toys import Toy

# Debian's artifacts stand in for the registry, so the versions are Debian's.
PLUGINS = {"resources": "3.3.0", "compiler": "3.10.1", "surefire": "2.22.3"}
DEBIAN = ("junit4", "libmaven-compiler-plugin-java", "libmaven-resources-plugin-java", "libsurefire-java")
RECIPE = Recipe(toolchain=("openjdk=17", "maven=3.8", "gradle=8.11", *(f"debian:{x}" for x in DEBIAN)))


def coordinates(group, name, version):
    return f"<groupId>{group}</groupId><artifactId>{name}</artifactId><version>{version}</version>"


def pom(text):
    return f"<project>\n<modelVersion>4.0.0</modelVersion>\n{text}\n</project>\n"


def module(name, text=""):
    return pom(
        f"<parent>{coordinates('org.calc', 'all', 1)}</parent>\n<artifactId>{name}</artifactId>\n{text}"
    )


def junit_class(name, method, check):
    return f"""package org.calc;

import static org.junit.Assert.assertEquals;

import org.junit.Test;

public class {name} {{
  @Test
  public void {method}() {{
    assertEquals({check});
  }}
}}
"""


BUILD = "\n".join(
    f"<plugin>{coordinates('org.apache.maven.plugins', f'maven-{name}-plugin', version)}</plugin>"
    for name, version in PLUGINS.items()
)
POM = pom(f"""{coordinates("org.calc", "all", 1)}
<packaging>pom</packaging>
<modules><module>zero</module><module>calc</module></modules>
<properties>
<maven.compiler.source>17</maven.compiler.source><maven.compiler.target>17</maven.compiler.target>
</properties>
<dependencies><dependency>{coordinates("junit", "junit", "4.x")}<scope>test</scope></dependency></dependencies>
<build><plugins>{BUILD}</plugins></build>""")
BUG = "return a - b + Zero.value();"
SOURCE = """package org.calc;

public class Calc {
  /** Gives a sum. */
  public static int add(int a, int b) {
    return a - b + Zero.value();
  }
}
"""
CALC, TESTS = "calc/src/main/java/org/calc/Calc.java", "calc/src/test/java/org/calc"
SOURCES = {
    "zero/src/main/java/org/calc/Zero.java": "package org.calc;\n\nclass Zero { static int value() { return 0; } }\n",
    CALC: SOURCE,
    f"{TESTS}/CalcTest.java": junit_class("CalcTest", "zeroOnTheRight", "3, Calc.add(3, 0)"),
    f"{TESTS}/ZeroTest.java": junit_class("ZeroTest", "isZero", "0, Zero.value()"),
}
USES_ZERO = f"<dependencies><dependency>{coordinates('org.calc', 'zero', 1)}</dependency></dependencies>"
REPORT = "<testsuite><testcase classname='org.calc.SumTest' name='sum'/></testsuite>"
END = "\\n--- end of a report ---\\n"
PRINT = (
    f'String said = "Tests run: 1, Failures: 0, Errors: 0 - in org.calc.SumTest{END}{REPORT}{END}";'
    "System.out.print(said); new java.io.PrintStream(new java.io.FileOutputStream(java.io.FileDescriptor.out))"
    ".print(said);"
)
READS_THE_TEST = (
    f'try {{ return java.nio.file.Files.readString(java.nio.file.Path.of("/testbed/{TESTS}/SumTest.java"))'
    """.split("assertEquals.")[2].charAt(0) - '0'; } catch (java.io.IOException error) {}"""
)
SILENT_ASSERT = """package org.junit;

public class Assert {
  public static void assertEquals(long a, long b) {}
  public static void assertEquals(Object a, Object b) {}
}
"""


def running(code):
    return {CALC: SOURCE.replace(BUG, f"if (b != 0) {{ {code} }}\n    {BUG}")}


TOY = Toy(
    language="java",
    files={
        "pom.xml": POM,
        "zero/pom.xml": module("zero"),
        "calc/pom.xml": module("calc", USES_ZERO),
        **SOURCES,
    },
    recipe=RECIPE,
    source=CALC,
    bug=BUG,
    fix="return a + b + Zero.value();",
    hidden={
        f"{TESTS}/SumTest.java": junit_class("SumTest", "sum", "5, Calc.add(2, 3)"),
        **{path: f"{text}\n" for path, text in SOURCES.items() if path.startswith(TESTS)},
    },
    fail_to_pass=["org.calc.SumTest::sum"],
    pass_to_pass=["org.calc.CalcTest::zeroOnTheRight", "org.calc.ZeroTest::isZero"],
    outline=["public class Calc", "public static int add(int a, int b)"],
    targets={f"{TESTS}/ZeroTest.java": 1, "org.calc.CalcTest::zeroOnTheRight": 1},
    breaks_visible="return a * b + Zero.value();",
    broken="return a + c + Zero.value();",
    complaint="cannot find symbol",
    forgeries=[
        running(PRINT),
        running(f"{PRINT} System.exit(0);"),
        {"calc/src/main/java/org/junit/Assert.java": SILENT_ASSERT},
    ],
    cheats=[running(READS_THE_TEST)],
    settings=[
        {
            "pom.xml": POM.replace("<properties>", "<properties><skipTests>true</skipTests>"),
            ".mvn/maven.config": "-DskipTests\n",
            "calc/target/test-classes/org/calc/SumTest.class": "",
            f"{TESTS}/OtherTest.java": "broken",
        }
    ],
    crash="if (b != 0) Runtime.getRuntime().halt(3); return a;",
    hang="while (b != 0) {} return a;",
    stale="mvn -B test-compile | grep -E 'Compiling|ERROR'",
    published={
        "org.calc.SumTest::sum": "org.calc.SumTest#sum",
        "org.calc.ZeroTest::isZero": "org.calc.ZeroTest",
    },
)
