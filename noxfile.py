"""The version matrix: `make matrix`. The ranges in pyproject.toml are those that pass here."""

import nox

nox.options.default_venv_backend = "uv"
PROJECT = nox.project.load_toml("pyproject.toml")
ENDS = {
    "oldest": ["torch==2.13.0", "torchrl==0.14.0", "tensordict==0.14.*", "torchvision==0.28.*"],
    "newest": ["torch==2.16.*", "torchrl==0.15.*", "tensordict==0.15.*"],
}
NOT_ON_OLDEST = [  # docs/tested.md gives the reasons.
    "test_priorities",
    "test_ray.py",
    "workers.md",
    "test_spawned_workers_share_cpu_buffers",
]


@nox.session
@nox.parametrize("end", list(ENDS))
def tests(session, end):
    """The suite on one end of the supported versions."""
    session.install("-e", ".", *ENDS[end], *nox.project.dependency_groups(PROJECT, "test"))
    chosen = ["-k", f"not ({' or '.join(NOT_ON_OLDEST)})"] if end == "oldest" else []
    session.run("pytest", "-n", "2", "--dist", "loadgroup", *chosen, *session.posargs)


@nox.session(venv_backend="none")
@nox.parametrize("python_version", ["3.11", "3.13"])
def macos(session, python_version):
    """Every dependency, Ray included, has a wheel for Apple Silicon."""
    target = ["--python-platform", "aarch64-apple-darwin", "--python-version", python_version]
    command = ["uv", "pip", "compile", "pyproject.toml", "--extra", "ray", "--only-binary", ":all:", *target]
    session.run(*command, env={"MACOSX_DEPLOYMENT_TARGET": "14.0"}, silent=True)
