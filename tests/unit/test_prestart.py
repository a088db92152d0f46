"""A private Ray has a home of its own, and its workers must still find the user's caches."""

import subprocess
import sys

from rollserve.fleet.local import private_environment


def test_a_worker_looks_for_models_in_the_users_home(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    monkeypatch.setenv("HOME", str(home := tmp_path / "user"))
    for name in ("HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    code = "import rollserve.fleet.prestart, huggingface_hub.constants as hub; print(hub.HF_HOME)"
    found = subprocess.check_output(
        [sys.executable, "-c", code], env=private_environment(tmp_path), text=True
    )
    assert found.strip() == str(home / ".cache/huggingface")
