"""Programs that the host runs, kept in the store where the machine lacks them."""

import re
import shutil
import subprocess

from repairgym.store import conda
from repairgym.store.home import Store, explaining_disk_errors
from repairgym.store.locks import locked
from repairgym.store.scratch import remove_tree


def version_of(program: str) -> tuple[int, ...]:
    said = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    found = re.search(r"\d+(\.\d+)+", said)
    return tuple(map(int, found[0].split("."))) if found else ()


def fetch_program(package: str, spec: str, program: str) -> str:
    """The path of `program`, from conda-forge's `package` at first use."""
    store = Store.current()
    prefix = store.root / "programs" / package
    if not prefix.exists():
        with explaining_disk_errors(store.root, "REPAIRGYM_HOME"), locked(store.root / "locks" / package):
            if not prefix.exists():
                partial = prefix.with_suffix(".partial")
                remove_tree(partial)
                with conda.installed([spec], str(prefix)) as (folder, _):
                    shutil.copytree(folder, partial, symlinks=True)
                partial.rename(prefix)
    return str(prefix / "bin" / program)
