"""The toy task as each published set would write it."""

import json

from projects import BUGGY, FIXED, HIDDEN_TESTS, TOY_FILES, VISIBLE_TESTS, diff

FIX = diff({"calc/__init__.py": FIXED})
BUG = diff({"calc/__init__.py": BUGGY}, {"calc/__init__.py": FIXED})
TESTS = diff({"tests/test_sum.py": HIDDEN_TESTS})
TARGET, OTHER = "tests/test_sum.py::test_sum_of_two_and_three", "tests/test_calc.py::test_zero"
CLASSIC = {
    "instance_id": "acme__calc-7",
    "repo": "acme/calc",
    "base_commit": "abc",
    "problem_statement": "Adding subtracts.",
    "patch": FIX,
    "test_patch": TESTS,
    "FAIL_TO_PASS": [TARGET],
    "PASS_TO_PASS": [OTHER],
}


def _file_diff(path, new):
    note = None if path in TOY_FILES else "new file mode 100644"
    return {
        "header": {"file": {"path": path}, "misc_line": note},
        "old_file_content": TOY_FILES.get(path, ""),
        "new_file_content": new,
    }


ROWS = {
    "swe-bench": CLASSIC,
    "swe-smith": {
        "instance_id": "acme__calc.js.0123abcd.func_basic__x1",
        "repo": "swesmith/acme__calc.js.0123abcd",
        "image_name": "swesmith.x86_64.Acme__calc.js.0123abcd",
        "problem_statement": "Adding subtracts.",
        "patch": BUG,
        "FAIL_TO_PASS": [TARGET, "calc/__init__.py::calc.add"],
        "PASS_TO_PASS": [OTHER],
    },
    "swe-rebench-v1": CLASSIC
    | {
        "docker_image": "swerebench/calc-7",
        "install_config": {
            "python": "3.9",
            "test_cmd": "python -m pytest -rA",
            "log_parser": "parse_log_pytest",
        },
    },
    "swe-rebench-v2": CLASSIC
    | {
        "image_name": "swerebenchv2/acme-calc:7",
        "PASS_TO_PASS": [f"{OTHER} (12ms)"],
        "install_config": {"test_cmd": ["true", "python -m pytest -rA"], "log_parser": "parse_log_other"},
    },
    "r2e-gym": {
        "repo_name": "calc",
        "docker_image": "r2e/calc_final:abc",
        "commit_hash": "abc",
        "problem_statement": "Thinking aloud.\n[ISSUE]\nAdding subtracts.\n[/ISSUE]",
        "parsed_commit_content": json.dumps(
            {
                "file_diffs": [
                    _file_diff("calc/__init__.py", FIXED),
                    _file_diff("tests/test_sum.py", HIDDEN_TESTS),
                ]
            }
        ),
        "execution_result_content": json.dumps(
            {
                "test_file_names": ["test_1.py", "test_2.py"],
                "test_file_codes": [HIDDEN_TESTS, VISIBLE_TESTS.replace("bump() == 1", "bump() == 2")],
                "old_commit_res_stdout": "\x1b[32mPASSED\x1b[0m r2e_tests/test_2.py::\x1b[1mtest_zero\x1b[0m\n",
            }
        ),
        "expected_output_json": json.dumps(
            {
                "test_sum_of_two_and_three": "PASSED",
                "\x1b[1mtest_zero\x1b[0m": "PASSED",
                "test_counter": "FAILED",
            }
        ),
    },
    "multi-swe-bench": {
        "org": "Acme",
        "repo": "calc",
        "number": 7,
        "title": "Use + in add",
        "base": {"sha": "abc"},
        "resolved_issues": [{"title": "Adding subtracts.", "body": None}],
        "fix_patch": FIX,
        "test_patch": TESTS,
        **{f"{kind}2p_tests": {f"Test{kind.upper()}": {"fix": "PASS"}} for kind in "fsnp"},
    },
}
