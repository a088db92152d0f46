"""Stock clients against two real replicas. `make test-clients` gives each its own environment."""

import subprocess
from pathlib import Path

import pytest

from tests.support import models
from tests.support.service import Service

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tiny-model")


@pytest.fixture(scope="session")
def base(model_folder):
    return models.save_model(model_folder, seed=0)


@pytest.fixture(scope="session")
def service(base, model_folder, tmp_path_factory):
    flags = [
        "--replicas",
        2,
        "--max-lora-rank",
        8,
        "--max-loras",
        3,
        "--tool-call-parser",
        "hermes",
    ]
    with Service(model_folder, tmp_path_factory.mktemp("clients") / "store", *flags) as started:
        yield started.wait_until_ready()


@pytest.fixture
def run_in(tmp_path):
    def run(environment, *arguments, **options):
        python = HERE.parents[1] / f".venv/clients/{environment}/bin/python"
        command = [python, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
        return done.stdout

    return run
