"""Runs clang-tidy on sources: tidy.py COMPILE_COMMANDS[:MORE] WORK_FOLDER FILE ...

Nearly all of its time goes into system headers, so the files under src, tests or bench that share
their flags are checked as one unit. If their private names clash, it is halved until they do not.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

GCC_ONLY = re.compile(r" (-Winvalid-pch|-include \S+cmake_pch\.hxx|-Wno-maybe-uninitialized)")
FILE_NAMES = re.compile(r" -[oc] (\"[^\"]*\"|\S+)")
INCLUDES = re.compile(r'#include "(.+)"')
ENTRY_POINT = re.compile(r"^int main\(|LLVMFuzzerTestOneInput", re.MULTILINE)
# clang-tidy checks these only in the main file, so files that have any get a second, quick look.
ALIASES = re.compile(r"^\s*(using [\w:]+;|namespace \w+ =)", re.MULTILINE)
ALIAS_CHECKS = "--checks=-*,misc-unused-using-decls,misc-unused-alias-decls"


def flags_by_file(database: Path) -> dict[Path, str]:
    flags: dict[Path, str] = {}
    for entry in json.loads(database.read_text()):
        unit = Path(entry["file"]).resolve()
        members = INCLUDES.findall(unit.read_text()) if unit.parent.name == "Unity" else [unit]
        for file in map(Path, members):
            # Kernels have a command per instruction set; the most used one stands for all.
            if file not in flags or "SPANSTEP_ISA=avx2" in entry["command"]:
                flags[file] = FILE_NAMES.sub("", GCC_ONLY.sub("", entry["command"]))
    return flags


def findings(file: Path, flags: str, *options: str) -> str:
    command = ["clang-tidy", "--quiet", *options, str(file), "--", *shlex.split(flags)[1:]]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return "" if result.returncode == 0 else f"{file}:\n{result.stdout}{result.stderr}"


def check_unit(unit: Path, files: list[Path], flags: str) -> str:
    if len(files) == 1:
        # A program alone uses few of its headers' templates; the others need no parsing.
        return findings(files[0], f"{flags} -fdelayed-template-parsing")
    unit.write_text("".join(f'#include "{file}"  // NOLINT\n' for file in files))
    report = findings(unit, flags)
    if "clang-diagnostic-error" not in report:
        aliased = [file for file in files if ALIASES.search(file.read_text())]
        return report + "".join(findings(file, flags, ALIAS_CHECKS) for file in aliased)
    print(f"halving {unit}, which does not compile as one", flush=True)
    half = len(files) // 2
    return check_unit(unit, files[:half], flags) + check_unit(unit, files[half:], flags)


def main(databases: str, folder: Path, files: list[Path]) -> int:
    flags: dict[Path, str] = {}
    for database in databases.split(":"):
        flags |= flags_by_file(Path(database))
    units: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for file in files:
        if file not in flags:
            sys.exit(f"{file} has no compile command in {databases}")
        alone = file.suffix == ".c" or ENTRY_POINT.search(file.read_text())
        units[file if alone else Path(file.relative_to(Path.cwd()).parts[0]), flags[file]].append(
            file
        )
    folder.mkdir(exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            pool.submit(check_unit, folder / f"unit{number}.cpp", members, unit_flags)
            for number, ((_, unit_flags), members) in enumerate(
                sorted(units.items(), key=lambda unit: -len(unit[1]))
            )
        ]
    report = "".join(job.result() for job in jobs)
    print(report, end="")
    return 1 if report else 0


if __name__ == "__main__":
    paths = [Path(argument).resolve() for argument in sys.argv[2:]]
    sys.exit(main(sys.argv[1], paths[0], paths[1:]))
