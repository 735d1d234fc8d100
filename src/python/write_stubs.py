"""Writes rules.pyi and recipes.pyi: write_stubs.py FOLDER_OF_CORE OUTPUT_FOLDER"""

import importlib
import json
import runpy
import sys
import textwrap
from pathlib import Path
from typing import Any

HEAD = """from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat

from ._options import {base}
"""
docstring = runpy.run_path(str(Path(__file__).parent / "spanstep/_meanings.py"))["docstring"]


def stub(base: str, entry: dict[str, Any]) -> str:
    kinds = {name: kind for name, kind, _ in entry["options"]}
    if base == "Rule":
        kinds["lr"] += " | SupportsFloat | Callable[[Any], Any]"
    options = "".join(f"    {name}: {kind} = ...\n" for name, kind in kinds.items())
    body = textwrap.indent(f'"""{docstring(entry)}\n"""\n', "    ") + options
    return f"\n@dataclass(kw_only=True, frozen=True)\nclass {entry['class']}({base}):\n{body}"


def main(core: str, output: Path) -> None:
    sys.path.insert(0, core)
    for kind, entries in json.loads(importlib.import_module("_core").option_tables()).items():
        base = kind.title()
        classes = "".join(stub(base, entry) for entry in entries)
        names = f"\n__all__ = {[entry['class'] for entry in entries]}\n"
        (output / f"{kind}s.pyi").write_text(HEAD.format(base=base) + names + classes)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
