"""The version matrix: `make matrix`. The ranges in pyproject.toml are those that pass here."""

import nox

nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True
nox.options.download_python = "never"
PROJECT = nox.project.load_toml("pyproject.toml")


@nox.session(python="3.11")
def oldest(session):
    """The suite on the oldest supported versions."""
    run_suite(session, ["torch==2.14.0", "torchrl==0.15.0", "tensordict==0.15.7"])


@nox.session(python="3.14")
def newest(session):
    """The suite on the newest supported versions."""
    run_suite(session, ["torch==2.16.*", "torchrl==0.15.*", "tensordict==0.15.*"])


@nox.session(venv_backend="none")
@nox.parametrize("python_version", ["3.11", "3.12", "3.13", "3.14"])
def macos(session, python_version):
    """Every dependency, those of Ray and of the tests included, has a wheel for Apple Silicon."""
    target = ["--python-platform", "aarch64-apple-darwin", "--python-version", python_version]
    wanted = ["pyproject.toml", "--extra", "ray", "--group", "test", "--only-binary", ":all:"]
    session.run("uv", "pip", "compile", *wanted, *target, env={"MACOSX_DEPLOYMENT_TARGET": "14.0"}, silent=True)


def run_suite(session, versions):
    session.install("--compile-bytecode", "-e", ".", *versions, *nox.project.dependency_groups(PROJECT, "test"))
    session.run("pytest", "-n", "2", "--dist", "loadgroup", *session.posargs)
