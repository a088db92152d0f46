"""Writes the settings' part of the chart's schema from `Settings`. `make manifests` runs it."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_camel

from rollserve.settings import Settings

_SCHEMA = Path(__file__).with_name("rollserve") / "values.schema.json"
_KEY = {"pattern": "^[!-~]+$"}
_PORT = {"minimum": 1024, "not": {"enum": [6379, 8080, 8265]}}  # Ray has those.
_TEXT = {"minLength": 1}
# What a pod cannot take, though `serve` can.
_NARROWER: dict[str, dict[str, Any]] = {
    "admin_key": _KEY,
    "api_key": _KEY,
    "engine_log_file": _TEXT,
    "data_port": _PORT,
    "grpc_port": _PORT,
    "host": {"enum": ["0.0.0.0", "::"]},
    "log_file": _TEXT,
    "longest_rollout_seconds": {"type": "integer"},
    "max_replicas": {"type": "integer", "maximum": 10_000},
    "min_replicas": {"type": "integer"},
    "port": _PORT,
    "reasoning_parser": _TEXT,
    "revision": _TEXT,
    "served_model_name": _TEXT,
    "store": {"pattern": "^(s3|gs|az)://."},
    "tensor_parallel_size": {"maximum": 16},
    "tool_call_parser": _TEXT,
}


def _rules(schema: Any) -> Any:
    """Without what is only prose: values.yaml has that."""
    if isinstance(schema, list):
        return list(map(_rules, schema))
    if not isinstance(schema, dict):
        return schema
    prose = {"default", "description", "format", "title", "writeOnly"}
    return {key: _rules(value) for key, value in schema.items() if key not in prose}


def generate() -> str:
    """Each setting has a line of its own, between `global` and `image`."""
    lines = [
        f'    "{to_camel(name)}": {json.dumps(_rules(schema) | _NARROWER.get(name, {}))},\n'
        for name, schema in Settings.model_json_schema()["properties"].items()
    ]
    settings = re.compile(r'(^    "global": .*?\n).*?(?=^    "image")', re.MULTILINE | re.DOTALL)
    return settings.sub(lambda found: found[1] + "".join(lines), _SCHEMA.read_text(), count=1)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(generate())
