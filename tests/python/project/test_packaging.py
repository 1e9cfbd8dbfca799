"""recurd as others get it: from a wheel, a git URL or an install tree, outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import ROOT

import recurd

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1200)]

BUILD = Path(os.environ.get("RECURD_BUILD_DIR") or ROOT / "build")
DEVELOPMENT = ("PYTHONPATH", "RECURD_PREFIX", "LD_LIBRARY_PATH")
CONSUMER = """
cmake_minimum_required(VERSION 3.16)
project(consumer C)
find_package(recurd 0.1 REQUIRED)
add_executable(stream stream.c)
target_link_libraries(stream PRIVATE recurd::recurd)
"""


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in DEVELOPMENT}
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


def install(folder: Path, *requirements: str | Path, **variables: str) -> Path:
    """Makes a fresh environment, and returns its bin folder."""
    run(sys.executable, "-m", "venv", "fresh env", cwd=folder)
    bin = folder / "fresh env/bin"
    run(bin / "python", "-m", "pip", "install", *requirements, cwd=folder, **variables)
    return bin


def first_example(page: str) -> str:
    found = re.search(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert found, f"{page} has no Python example"
    return found[1]


def check_installation(bin: Path, folder: Path) -> None:
    path = f"{bin}{os.pathsep}{os.environ['PATH']}"
    for program in ("recurd", "recurd-cli", "recurd-bench"):
        assert (bin / program).exists()
        assert program in run(program, "--help", cwd=folder, PATH=path)

    (native,) = bin.parent.glob("lib/python3*/site-packages/recurd/_native")
    needs = run("ldd", *native.glob("bin/*"), *native.glob("lib/*.so.*"), cwd=folder)
    outside = {
        name for name, file in re.findall(r"(\S+) => (.*)", needs) if str(native) not in file
    }
    runtimes = r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so"
    assert not {name for name in outside if not re.match(runtimes, name)}

    for page in ("docs/reference/python.md", "README.md"):
        (folder / "example.py").write_text(first_example(page))
        run(bin / "python", "example.py", cwd=folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_serves_every_python_and_holds_nothing_twice(wheel: Path) -> None:
    assert wheel.name.startswith(f"recurd-{recurd.__version__}-py3-none-linux")
    names = zipfile.ZipFile(wheel).namelist()
    assert "recurd/py.typed" in names
    assert [name for name in names if "librecurd" in name] == ["recurd/_native/lib/librecurd.so.0"]


def test_the_wheel_is_a_plug_in_of_vllm(wheel: Path) -> None:
    entries = zipfile.ZipFile(wheel).read(f"recurd-{recurd.__version__}.dist-info/entry_points.txt")
    assert b"[vllm.general_plugins]\nrecurd = recurd.vllm:register\n" in entries


def test_the_wheel_has_the_licence_of_each_library_in_it(wheel: Path) -> None:
    names = "\n".join(zipfile.ZipFile(wheel).namelist())
    libraries = set(re.findall(r"/lib/recurd/([^/\n]+)\.so", names))
    assert "libnng" in libraries
    assert set(re.findall(r"/lib/recurd/licenses/([^/\n]+)/.", names)) == libraries


def test_pip_installs_the_wheel(wheel: Path, tmp_path: Path) -> None:
    check_installation(install(tmp_path, wheel), tmp_path)


def test_pip_installs_from_a_git_url(tmp_path: Path) -> None:
    """This takes the last commit. The wheel has shown that CUDA builds, so here it is left out."""
    options = f"{os.environ.get('CMAKE_ARGS', '')} -DRECURD_CUDA=OFF"
    # pip clones into TMPDIR. With that as its base, ccache recognises the clone's files.
    folders = {"TMPDIR": str(tmp_path), "CCACHE_BASEDIR": str(tmp_path)}
    bin = install(tmp_path, f"git+{ROOT.as_uri()}", CMAKE_ARGS=options, **folders)
    check_installation(bin, tmp_path)


@pytest.fixture(scope="module")
def tree(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("tree")
    run("cmake", "--install", BUILD, "--prefix", folder / "installed", cwd=folder)
    return (folder / "installed").rename(folder / "moved")


def test_pkg_config_builds_a_c_program(client: recurd.Client, tree: Path, tmp_path: Path) -> None:
    shutil.copy(ROOT / "clients/c/examples/stream.c", tmp_path)
    search = str(tree / "lib/pkgconfig")
    flags = run("pkg-config", "--cflags", "--libs", "recurd", cwd=tmp_path, PKG_CONFIG_PATH=search)
    run("cc", "stream.c", *shlex.split(flags), "-o", "stream", cwd=tmp_path)
    before = client.info().tokens
    run("./stream", cwd=tmp_path, RECURD_URL=client.url)
    assert client.info().tokens > before


def test_cmake_builds_a_c_program(client: recurd.Client, tree: Path, tmp_path: Path) -> None:
    shutil.copy(ROOT / "clients/c/examples/stream.c", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(CONSUMER)
    run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={tree}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    before = client.info().tokens
    run("build/stream", cwd=tmp_path, RECURD_URL=client.url)
    assert client.info().tokens > before


def test_pynng_and_msgpack_are_enough(client: recurd.Client, tmp_path: Path) -> None:
    bin = install(tmp_path, "pynng", "msgpack")
    shutil.copy(ROOT / "clients/python/examples/bare_protocol.py", tmp_path)
    output = run(bin / "python", "bare_protocol.py", client.url, cwd=tmp_path)
    assert "recalled [2.0, 3.0, 5.0, 7.0]" in output
