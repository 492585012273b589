"""Installed away from the checkout, the program serves a model and the library builds into others' programs."""

import os
import shlex
import shutil
import subprocess

import pytest
from helpers.server import Server

CONSUMER = """cmake_minimum_required(VERSION 3.18)
project(consumer C)
find_package(Roton 0.1 REQUIRED)
foreach(library roton roton_static)
  add_executable(with_${library} chat.c)
  target_link_libraries(with_${library} Roton::${library})
endforeach()
"""


def run(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


@pytest.fixture(scope="module")
def prefix(build, sanitized, tmp_path_factory):
    if sanitized:
        pytest.skip("a sanitized build is not for installing")
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build, "--prefix", folder / "first place")
    return (folder / "first place").rename(folder / "moved")


@pytest.fixture(scope="module")
def libdir(prefix):
    return next(prefix.rglob("libroton.so")).parent


@pytest.fixture(scope="module")
def packages(build, prefix, tmp_path_factory):
    need("dpkg-deb", "dpkg-shlibdeps", "file")
    folder = tmp_path_factory.mktemp("packages")
    run("cpack", "--config", build / "CPackConfig.cmake", "-B", folder)
    return folder


def test_the_libraries_export_only_their_own_names(libdir):
    for name, scope in [("libroton.so", "--dynamic"), ("libroton.a", "--extern-only")]:
        listing = run("nm", scope, "--defined-only", libdir / name)
        names = [line.split()[2] for line in listing.splitlines() if len(line.split()) == 3]
        assert "roton_chat_reply" in names and [name for name in names if not name.startswith("roton_")] == []


def test_the_example_builds_with_pkg_config(prefix, libdir, parrot, tmp_path):
    need("pkg-config")
    environment = {**os.environ, "PKG_CONFIG_PATH": libdir / "pkgconfig", "LD_LIBRARY_PATH": libdir}
    example, program = next(prefix.rglob("chat.c")), tmp_path / "chat"
    for kind in [[], ["--static"]]:
        flags = shlex.split(run("pkg-config", "--cflags", "--libs", *kind, "roton", env=environment))
        flags = ["-l:libroton.a" if kind and flag == "-lroton" else flag for flag in flags]
        run("cc", "-std=c99", "-Wall", "-Wpedantic", "-Werror", example, *flags, "-o", program)
        assert ("libroton" in run("ldd", program, env=environment)) == (not kind)
        output = run(program, parrot / "parrot-Q4_K_M.gguf", "Say «Hello»", "Say «Again»", env=environment)
        assert output.splitlines()[::2] == ["Hello", "Again"]


def test_the_example_builds_with_cmake(prefix, tmp_path):
    shutil.copy(next(prefix.rglob("chat.c")), tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(CONSUMER)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    for name in ["with_roton", "with_roton_static"]:
        result = subprocess.run([tmp_path / "build" / name, tmp_path / "absent.gguf", "Hi"], capture_output=True)
        assert result.returncode == 1 and b"absent.gguf" in result.stderr


def test_the_header_compiles_as_cxx(prefix):
    run("c++", "-fsyntax-only", "-Wall", "-Wpedantic", "-Werror", "-x", "c++", prefix / "include/roton.h")


def test_the_deb_serves_a_model_and_needs_no_cuda(packages, smollm, tmp_path):
    deb = next(packages.glob("*.deb"))
    depends = run("dpkg-deb", "--field", deb, "Depends")
    assert "libjson-c" in depends and "cuda" not in depends and "nvidia" not in depends
    run("dpkg-deb", "--extract", deb, tmp_path)
    assert (tmp_path / "usr/lib/systemd/system/roton.service").exists()
    with Server(tmp_path / "usr/bin/roton", smollm, "--context", 256, cwd=tmp_path) as server:
        assert server.chat("Hi", max_tokens=3)["choices"][0]["message"]["content"]


def test_the_tarball_runs_where_it_is_unpacked(packages, tmp_path):
    run("tar", "-xf", next(packages.glob("*.tar.gz")), "-C", tmp_path)
    assert "roton" in run(next(tmp_path.glob("*/bin/roton")), "--version")
