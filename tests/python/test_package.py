"""What is quick to check of the package. tests/packaging/python.sh installs it in every form."""

import importlib.metadata
import subprocess
import sys
import tarfile
from pathlib import Path

import spanstep

ROOT = Path(__file__).parents[2]


def python(program, *arguments, cwd):
    subprocess.run([sys.executable, "-B", "-c", program, *arguments], cwd=cwd, check=True)


def test_importing_it_imports_no_host(tmp_path):
    hosts = '{"jax", "optax", "torch"}'
    python(
        f"import sys; from spanstep import *; assert not {hosts} & set(sys.modules)", cwd=tmp_path
    )
    needed = [each for each in importlib.metadata.requires("spanstep") if "extra" not in each]
    assert needed == ["numpy>=1.24"]
    assert spanstep.jax.optimizer and "jax" not in spanstep.__all__


def test_it_carries_the_licence_and_the_notices():
    package = importlib.metadata.distribution("spanstep")
    assert package.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()
    for name in "Eigen", "Highway", "nlohmann", "nanobind":
        assert name in package.read_text("licenses/NOTICE")


def test_the_sdist_has_the_library_and_knows_its_version(tmp_path):
    build = "import sys, scikit_build_core.build as backend; backend.{}(sys.argv[1])".format
    python(build("build_sdist"), tmp_path, cwd=ROOT / "src/python")
    name = f"spanstep-{spanstep.__version__}"
    with tarfile.open(tmp_path / f"{name}.tar.gz") as sdist:
        sdist.extractall(tmp_path, filter="data")
    library = tmp_path / name / "library"
    assert (library / "src/rules/list.cpp").exists() and not (library / "src/python").exists()
    python(build("prepare_metadata_for_build_wheel"), tmp_path, cwd=tmp_path / name)
    assert (tmp_path / f"{name}.dist-info").exists()
