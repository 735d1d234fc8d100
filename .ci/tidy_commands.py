"""Rewrites a build's compile commands for clang-tidy: one per file, without what only GCC reads."""

import json
import re
import sys
from pathlib import Path

GCC_ONLY = re.compile(r" (-Winvalid-pch|-include \S+cmake_pch\.hxx|-Wno-maybe-uninitialized)")


def main(source: Path, target: Path) -> None:
    commands: dict[str, dict[str, str]] = {}
    for entry in json.loads(source.read_text()):
        # Kernels have a command per instruction set; the most used one stands for all.
        if entry["file"] not in commands or "SPANSTEP_ISA=avx2" in entry["command"]:
            commands[entry["file"]] = entry | {"command": GCC_ONLY.sub("", entry["command"])}
    target.parent.mkdir(exist_ok=True)
    target.write_text(json.dumps(list(commands.values())))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
