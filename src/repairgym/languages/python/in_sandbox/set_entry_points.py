"""Changes an installed project's entry points. The argument is JSON: its name, and the old and new ones."""

import configparser
import glob
import json
import os
import re
import sys
import sysconfig

_SCRIPT = "#!{}\nimport sys\nimport {module}\nsys.exit({module}.{function}())\n"


def main() -> None:
    name, old, new = json.loads(sys.argv[1])
    for folder in (x for place in sys.path for x in glob.glob(place + "/*.*-info")):
        if re.sub(r"[_.]+", "-", re.split(r"-\d|\.\w+-info", os.path.basename(folder))[0]).lower() != name:
            continue
        found = configparser.RawConfigParser(delimiters=("=",), strict=False)
        vars(found)["optionxform"] = str
        found.read(folder + "/entry_points.txt")
        for group in filter(found.has_section, old):
            for key in old[group]:
                found.remove_option(group, key)
        found.read_dict(new)
        with open(folder + "/entry_points.txt", "w") as file:
            found.write(file)
    for key, target in new.get("console_scripts", {}).items():
        path = os.path.join(sysconfig.get_path("scripts"), key)
        parts = re.match(r"(?P<module>[\w.]+) *: *(?P<function>[\w.]+)", target)
        # A project's script may not take the place of another package's, or of the interpreter.
        is_free = key in old.get("console_scripts", {}) or not os.path.lexists(path)
        if parts and is_free and "/" not in key:
            with open(path, "w") as file:
                file.write(_SCRIPT.format(sys.executable, **parts.groupdict()))
            os.chmod(path, 0o755)


if __name__ == "__main__":
    main()
