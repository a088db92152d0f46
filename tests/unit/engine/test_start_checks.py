"""What a replica checks before it starts vLLM."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import vllm

from rollserve.engine import config
from rollserve.errors import StartError
from rollserve.settings import Settings
from tests.support.models import save_model


@pytest.fixture
def configured(tmp_path):
    save_model(tmp_path, seed=0)

    def configure(**given):
        return config.configure(Settings(model=str(tmp_path), **given), tmp_path, 0)

    with mock.patch.dict(os.environ):
        yield configure


@pytest.mark.parametrize("other", ["0.20.2", "0.32.1", "0.36.0+cpu"])
def test_another_release_is_refused(configured, monkeypatch, other):
    monkeypatch.setattr(vllm, "__version__", other)
    with pytest.raises(StartError, match=re.escape(f"needs vLLM 0.32.0, and {other} is installed")):
        configured()


@pytest.mark.parametrize(
    ("given", "seen"), [({}, False), ({"gdn_prefill_backend": "flashinfer"}, True)]
)
def test_vllm_sees_an_installed_flashinfer_only_if_it_is_asked_for(tmp_path, given, seen):
    (tmp_path / "flashinfer.py").touch()
    (tmp_path / "flashinfer_cubin.py").touch()
    program = f"""
from rollserve.engine import processes
from vllm.utils.flashinfer import has_flashinfer
processes.prepare({given})
print(has_flashinfer())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.split()[-1] == str(seen)
