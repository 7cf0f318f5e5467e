"""Which JAX the Makefile installs, against a fake nvidia-smi and a fake pip."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SKIP_CHECK = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
OTHERS = {"jax", "nvidia-ml-py"}
CUDA = {
    "cpu": set(),
    "cuda-compiler": {"jax-cuda12-plugin", "jax-cuda12-pjrt", "nvidia-cuda-nvcc-cu12"},
    "cuda12": {"jax-cuda12-plugin", "jax-cuda12-pjrt", "nvidia-cudnn-cu12"},
    "cuda13": {"jax-cuda13-plugin", "jax-cuda13-pjrt", "nvidia-cudnn-cu13"},
}
# `python -m pip`, with an empty file for each installed package.
PIP = r"""#!/bin/sh
cd "$(dirname "$0")/../packages"
shift 2
echo "$*" >> ../log
case "$*" in
  freeze) ls | sed 's/$/==1.0/' ;;
  uninstall*) shift 3; rm "$@" ;;
  *cuda-compiler*) touch jax-cuda12-plugin jax-cuda12-pjrt nvidia-cuda-nvcc-cu12 ;;
  *jax?cuda*)
    n=$(echo "$*" | grep -o 'cuda1.' | cut -c5-)
    touch jax-cuda$n-plugin jax-cuda$n-pjrt nvidia-cudnn-cu$n
    test -z "$INTERRUPT" ;;
esac
"""


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def venv(tmp_path):
    for folder in ("bin", "packages"):
        (tmp_path / folder).mkdir()
    for name in OTHERS:
        (tmp_path / "packages" / name).touch()
    (tmp_path / ".installed").touch()
    program(tmp_path / "bin/python", PIP)
    program(tmp_path / "bin/jaxviz", '#!/bin/sh\nenv > "$(dirname "$0")/../environment"\n')
    program(tmp_path / "bin/uname", "#!/bin/sh\necho Linux\n")
    program(tmp_path / "bin/nvidia-smi", "#!/bin/sh\necho NVIDIA-SMI has failed; exit 9\n")
    return tmp_path


def make_lab(venv, *options):
    path = {"PATH": f"{venv / 'bin'}:{os.environ['PATH']}"}
    command = ["make", "--silent", "lab", f"VENV={venv}", *options]
    return subprocess.check_output(command, cwd=ROOT, env=path, text=True)


def installed(venv):
    return {file.name for file in (venv / "packages").iterdir()}


@pytest.mark.parametrize(
    ("gpus", "options", "chosen", "announcement"),
    [
        ("580.65.06, 9.0", [], "cuda13", "(cuda13)"),
        ("610.10, 12.0\n610.10, 7.5", [], "cuda13", "(cuda13)"),
        ("575.64.03, 9.0", [], "cuda12", "(cuda12)"),
        ("525.60.13, 8.0", [], "cuda12", "(cuda12)"),
        ("580.65.06, 7.0", [], "cuda12", "(cuda12)"),
        ("580.65.06, 6.1\n580.65.06, 8.6", [], "cuda12", "(cuda12)"),
        ("520.61.05, 8.0", [], "cpu", "driver 525 or newer"),
        ("580.65.06, 9.0", ["JAX=cuda12"], "cuda12", "(cuda12)"),
    ],
)
def test_the_driver_and_the_gpus_choose_the_jax(venv, gpus, options, chosen, announcement):
    program(venv / "bin/nvidia-smi", f"#!/bin/sh\necho '{gpus}'\n")
    assert announcement in make_lab(venv, *options)
    assert installed(venv) == OTHERS | CUDA[chosen]


def test_linux_without_a_gpu_gets_the_compiler_and_is_told_how_to_do_without(venv):
    assert "make lab JAX=cpu" in make_lab(venv)
    assert installed(venv) == OTHERS | CUDA["cuda-compiler"]
    assert f"{SKIP_CHECK}=1" in (venv / "environment").read_text()
    assert make_lab(venv, "JAX=cpu") == ""
    assert installed(venv) == OTHERS


def test_a_gpu_keeps_jaxs_check_of_its_cuda_libraries(venv):
    make_lab(venv, "JAX=cuda12")
    assert SKIP_CHECK not in (venv / "environment").read_text()


@pytest.mark.slow
def test_the_compiler_extra_starts_jax_in_silence():
    if not importlib.util.find_spec("jax_cuda12_plugin"):
        pytest.skip("This needs the cuda-compiler extra.")
    if Path("/dev/nvidiactl").exists():
        pytest.skip("This needs a machine with no NVIDIA driver.")
    environment = os.environ | {SKIP_CHECK: "1", "JAX_PLATFORMS": ""}
    command = [sys.executable, "-c", "import jax; jax.devices()"]
    assert subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT) == b""


def test_on_a_mac_the_cpu_is_chosen_in_silence(venv):
    program(venv / "bin/uname", "#!/bin/sh\necho Darwin\n")
    assert make_lab(venv) == ""
    assert (venv / "log").read_text() == "install --quiet jax[cpu]\n"


def test_the_cpu_can_be_chosen_beside_a_gpu(venv):
    program(venv / "bin/nvidia-smi", "#!/bin/sh\necho '580.65.06, 9.0'\n")
    assert make_lab(venv, "JAX=cpu") == ""
    assert installed(venv) == OTHERS


def test_each_choice_replaces_the_last_even_when_going_back(venv):
    compiler = "cuda-compiler"
    for choice in ("cuda12", "cuda13", compiler, "cuda13", "cuda12", compiler, "cuda12", "cpu"):
        make_lab(venv, f"JAX={choice}")
        assert installed(venv) == OTHERS | CUDA[choice]


def test_the_same_choice_needs_no_pip(venv):
    make_lab(venv, "JAX=cuda13")
    (venv / "log").unlink()
    make_lab(venv, "JAX=cuda13")
    assert not (venv / "log").exists()


def test_a_reinstall_keeps_the_plugin_of_the_cuda_compiler_extra(venv):
    make_lab(venv, "JAX=cpu")
    (venv / "packages/jax-cuda12-plugin").touch()
    os.utime(venv / ".jax-cpu", (0, 0))
    make_lab(venv, "JAX=cpu")
    assert "jax-cuda12-plugin" in installed(venv)


def test_an_interrupted_install_is_cleared_away(venv):
    make_lab(venv, "JAX=cuda12")
    with pytest.raises(subprocess.CalledProcessError):
        make_lab(venv, "JAX=cuda13", "INTERRUPT=1")
    make_lab(venv, "JAX=cuda12")
    assert installed(venv) == OTHERS | CUDA["cuda12"]
