"""Building and loading the plugin, and hosts that it does not fit."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import llama_cpp
import pytest

import build
import spanstep_llama

GGML = Path(llama_cpp.__file__).parents[1] / "vendor" / "llama.cpp" / "ggml"
TABLES, TENSORS, DEVICES = "src/ggml-backend-impl.h", "include/ggml.h", "include/ggml-backend.h"
SPARE = "void* spare;"


def opening(table):
    return f"struct {table} {{", f"struct {table} {{ {SPARE}"


# Changes of the kinds that ggml has made between versions.
CHANGES = {
    "none": (TABLES, "", ""),
    "buffer types": (TABLES, *opening("ggml_backend_buffer_type_i")),
    "buffers": (TABLES, *opening("ggml_backend_buffer_i")),
    "backends": (TABLES, *opening("ggml_backend_i")),
    "devices": (TABLES, *opening("ggml_backend_device_i")),
    "properties": (DEVICES, *opening("ggml_backend_dev_props")),
    "tensors": (TENSORS, "        int32_t flags;", f"int32_t flags; {SPARE}"),
    "operations": (TENSORS, "GGML_OP_GET_REL_POS,", "GGML_OP_NEW, GGML_OP_GET_REL_POS,"),
    "version": (TABLES, "GGML_BACKEND_API_VERSION 2", "GGML_BACKEND_API_VERSION 3"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_sees_when_it_was_built_from_other_headers(change, tmp_path):
    shutil.copytree(GGML / "include", tmp_path / "include")
    (tmp_path / "src").mkdir()
    shutil.copy(GGML / TABLES, tmp_path / "src")
    file, old, new = CHANGES[change]
    assert old in (text := (tmp_path / file).read_text())
    (tmp_path / file).write_text(text.replace(old, new, 1))
    (tmp_path / "main.cpp").write_text(
        '#include "llama/device/fit.cpp"\n'
        "int main() { return spanstep::llama::misfit_of_host() == nullptr ? 0 : 7; }"
    )
    libraries = os.environ["LLAMA_CPP_LIB_PATH"]
    flags = ["-std=c++20", "-Iinclude", "-Isrc", f"-I{build.ROOT / 'src'}", f"-L{libraries}"]
    links = ["-lggml", "-lggml-base", f"-Wl,-rpath,{libraries},--allow-shlib-undefined"]
    subprocess.run(["c++", *flags, "main.cpp", *links], cwd=tmp_path, check=True)
    status = subprocess.run([tmp_path / "a.out"], check=False).returncode
    assert status == (0 if change == "none" else 7)


def test_loading_twice_adds_one_device(plugin):
    before = llama_cpp.llama_cpp._lib.ggml_backend_dev_count()
    spanstep_llama.load(plugin)
    assert llama_cpp.llama_cpp._lib.ggml_backend_dev_count() == before


@pytest.mark.parametrize("path", ["no/such/plugin.so", __file__, llama_cpp.llama_cpp._lib._name])
def test_a_wrong_path_raises_and_names_the_command(path):
    with pytest.raises(OSError, match=r"python src/llama/build\.py"):
        spanstep_llama.load(path)


def test_wrong_bits_raise(plugin, monkeypatch):
    monkeypatch.setenv("SPANSTEP_KV_BITS", "q4_0")
    with pytest.raises(OSError, match='SPANSTEP_KV_BITS is "q4_0"'):
        spanstep_llama.load(plugin)


def test_a_release_is_unpacked_once_and_a_failed_download_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "ROOT", tmp_path)
    monkeypatch.setattr(build, "RELEASE_URL", tmp_path.as_uri() + "/{}.tar.gz")
    with tarfile.open(tmp_path / "b1.tar.gz", "w:gz") as archive:
        archive.add(GGML / TABLES, f"llama.cpp-b1/ggml/{TABLES}")
    assert (build.sources_of("b1") / "ggml" / TABLES).is_file()
    (tmp_path / "b1.tar.gz").unlink()
    with pytest.raises(OSError, match="b2"):
        build.sources_of("b2")
    assert list((tmp_path / "build" / "sources").iterdir()) == [build.sources_of("b1")]
