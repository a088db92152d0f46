"""Installs the project outside the checkout, from packages that `make metadata` has cached."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def uv(*arguments):
    command = [sys.executable, "-m", "uv", "--quiet", "--offline", *map(str, arguments)]
    subprocess.run(command, check=True)


def copy_project(folder):
    shutil.copytree(
        ROOT / "service", folder / "service", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def build_wheel(folder):
    uv(
        "build",
        "--wheel",
        "--python",
        sys.executable,
        "--out-dir",
        folder,
        copy_project(folder / "source"),
    )
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url(folder):
    git = [
        "git",
        "-C",
        copy_project(folder),
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
    ]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *arguments], check=True)
    return f"git+file://{folder}"


def install(venv, requirement, *options):
    """Returns the new environment's bin folder."""
    uv("venv", "--python", sys.executable, venv)
    cached = ["--constraint", ROOT / "requirements/cpu.txt"]
    uv("pip", "install", "--python", venv / "bin/python", *cached, *options, requirement)
    return venv / "bin"
