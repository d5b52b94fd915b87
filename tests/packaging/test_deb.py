"""The .deb, unpacked into a folder so that the machine stays as it is."""

import os
import re
import subprocess

import pytest
from support import needs
from support.streams import Engine
from support.worker import BUILD, Worker


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    output("cpack", "-B", folder, "-D", "CPACK_DEBIAN_COMPRESSION_TYPE=gzip", cwd=BUILD)
    (deb,) = folder.glob("dsparkd_*.deb")
    output("dpkg", "--extract", deb, folder / "root")
    return deb


@pytest.fixture(scope="module")
def usr(package):
    return package.parent / "root" / "usr"


def test_it_depends_on_the_libraries_that_it_loads(package):
    depends = output("dpkg-deb", "--field", package, "Depends")
    assert "liburing2" in depends and "libsodium" in depends
    # It serves TCP without these.
    recommends = output("dpkg-deb", "--field", package, "Recommends")
    assert all(name in recommends and name not in depends for name in ("libibverbs1", "librdmacm1"))


def test_its_library_exports_only_what_the_headers_declare(usr):
    headers = "".join(header.read_text() for header in (usr / "include" / "dspark").iterdir())
    (library,) = usr.glob("lib/**/libdspark.so.2")
    symbols = output("nm", "--dynamic", "--defined-only", "--demangle", "--just-symbols", library).splitlines()
    assert any("Client::draft" in symbol for symbol in symbols)
    for symbol in symbols:
        name = re.fullmatch(r"(?:[a-z ]+ for )?dspark::([\w:~]+)(?:\[abi:\w+\])?(?:\(.*)?", symbol)
        assert name and all(re.search(rf"\b{part.strip('~')}\b", headers) for part in name[1].split("::")), symbol
        assert "Parts" not in name[1]


def test_its_program_serves_with_its_sample_config(usr, tmp_path):
    in_place_of_the_built_one = ["sh", "-c", 'shift; exec "$0" "$@"', usr / "bin" / "dsparkd"]
    flags = (
        "--config",
        usr / "share/dsparkd/dsparkd.conf",
        "--metrics=127.0.0.1:0",
        f"--status-file={tmp_path}/status",
    )
    with Worker(*flags, prefix=in_place_of_the_built_one) as worker, Engine.on(worker) as engine:
        assert os.readlink(f"/proc/{worker.process.pid}/exe") == str(usr / "bin" / "dsparkd")
        engine.decode(10)


def test_systemd_finds_nothing_wrong_with_its_unit_and_rates_it_as_confined(usr, tmp_path):
    unit = tmp_path / "dsparkd.service"
    unit.write_text(
        (usr / "lib/systemd/system/dsparkd.service").read_text().replace("=dsparkd serve", f"={usr}/bin/dsparkd serve")
    )
    (tmp_path / "dsparkd.service.d").mkdir()
    (tmp_path / "dsparkd.service.d/nvidia.conf").write_text(
        re.sub(r"\+nvidia-\w+", "+true", (usr / "share/dsparkd/nvidia.conf").read_text())
    )
    assert "RuntimeDirectoryPreserve=yes" in unit.read_text()
    assert unit.name not in output("systemd-analyze", "verify", unit, stderr=subprocess.STDOUT)
    output("systemd-analyze", "security", "--offline=true", "--threshold=25", unit)


def test_it_makes_the_units_user(package, usr):
    assert "systemd-sysusers dsparkd.conf" in output("dpkg-deb", "--info", package, "postinst")
    (usr.parent / "etc").mkdir()
    output(*needs.mount_namespace(), "systemd-sysusers", "--root", usr.parent, "dsparkd.conf")
    (user,) = re.findall(r"^User=(.*)", (usr / "lib/systemd/system/dsparkd.service").read_text(), re.MULTILINE)
    assert (usr.parent / "etc/passwd").read_text().startswith(f"{user}:")


def test_a_program_builds_against_its_library(usr, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(user CXX)\nfind_package(dsparkd 0.1 REQUIRED)\n"
        "add_executable(user user.cpp)\ntarget_link_libraries(user dsparkd::dspark)\n"
    )
    (tmp_path / "user.cpp").write_text(
        "".join(f"#include <dspark/{header.name}>\n" for header in (usr / "include" / "dspark").iterdir())
        + """int main() {
               const auto drafter = dspark::make_null_drafter({});
               const dspark::Server server({.network = {.listen = {"127.0.0.1:0"}}}, *drafter);
               return server.port() == 0;
             }"""
    )
    output("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={usr}")
    output("cmake", "--build", tmp_path / "build")
    output(tmp_path / "build" / "user")
