"""For versions.sh: this host, with the plugins that were built for it and for other versions."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llama_models import smollm2
from test_server import complete, serving
from test_smollm2 import manuals_program

HOSTS = Path(sys.prefix).parent
PLUGINS = sorted(HOSTS.glob("llama-*/lib/*/site-packages/libggml-spanstep.so"))


def run(program, folder):
    (folder / "model.gguf").symlink_to(smollm2())
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_the_manuals_lines_use_the_installed_plugin_and_map_the_weights(tmp_path):
    result = run(manuals_program() + "print(open('/proc/self/maps').read())", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "spanstep: the KV cache is in use for 30 layers" in result.stderr
    assert smollm2().name in result.stdout


@pytest.mark.parametrize("other", PLUGINS, ids=lambda path: path.parents[3].name)
def test_a_plugin_for_any_version_serves_or_declines(other, tmp_path):
    result = run(manuals_program().replace("load()", f"load({str(other)!r})"), tmp_path)
    serves = result.returncode == 0 and "the KV cache is in use" in result.stderr
    declines = result.returncode == 1 and "python src/llama/build.py" in result.stderr
    assert serves or (declines and not other.is_relative_to(sys.prefix)), result.stderr


def test_the_prebuilt_server_takes_this_hosts_plugin_or_declines_it(plugin, tmp_path):
    for file in plugin, Path(__file__).parents[2] / "src" / "llama" / "with-spanstep":
        shutil.copy(file, tmp_path)
    try:
        with serving(tmp_path / plugin.name) as server:
            complete(server, server.tokens[:10], 2)
            log = server.log.read_text()
    except AssertionError as exit_with_log:
        log = str(exit_with_log)
    assert ("the KV cache is in use" in log) != ("python src/llama/build.py" in log), log
