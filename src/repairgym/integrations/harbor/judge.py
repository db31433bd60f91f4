"""Copied into each Harbor task, to run there on Python 3.5 or later: JUDGE EXPECTED RESULTS.

Exits with 0 if every expected test has the status that the reference fix gives it.
"""

import json
import sys


def main(expected_file: str, results_file: str) -> int:
    with open(expected_file) as file:
        expected = json.load(file)["tests"]
    found = dict.fromkeys(expected, "missing")
    with open(results_file, errors="replace") as file:
        for line in file:
            try:
                event, name, status, _ = json.loads(line)
            except (ValueError, TypeError):
                continue
            # A test that is reported twice keeps the result that counts against the patch.
            if event == "finished" and name in found and found[name] in ("missing", *expected[name]):
                found[name] = status
    wrong = sorted(name for name in expected if found[name] not in expected[name])
    for name in wrong:
        print(ascii(name), "is", found[name], "but should be", expected[name][0])
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
