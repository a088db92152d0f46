"""The Helm chart, rendered."""

import base64
import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.support import programs

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/rollserve"
EXAMPLES = {path.stem: yaml.safe_load(path.read_text()) for path in CHART.glob("examples/*.yaml")}


class HelmError(Exception):
    pass


def helm(*arguments, values=None):
    command = [programs.find("helm"), *map(str, arguments), *(["--values", "-"] if values else [])]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if done.returncode:
        raise HelmError(done.stderr)
    return done.stdout


def render(chart=CHART, **values):
    """By kind and name."""
    text = helm("template", "rollserve", chart, values={"model": "org/model"} | values)
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each
    }


def service_spec(rendered):
    return rendered["RayService", "rollserve"]["spec"]


def groups(spec):
    cluster = spec["rayClusterConfig"]
    workers = {each["groupName"]: each for each in cluster["workerGroupSpecs"]}
    return {"head": cluster["headGroupSpec"], **workers}


def built_in_keys(rendered):
    data = rendered["Secret", "rollserve-keys"]["data"]
    return {name: base64.b64decode(key).decode() for name, key in data.items()}


def environment(rendered, group):
    """A pod's variables, as the kubelet would set them."""
    variables = {}
    for each in groups(service_spec(rendered))[group]["template"]["spec"]["containers"][0]["env"]:
        if source := each.get("valueFrom", {}).get("secretKeyRef"):
            secret = rendered["Secret", source["name"]]["data"][source["key"]]
            variables[each["name"]] = base64.b64decode(secret).decode()
        else:
            variables[each["name"]] = re.sub(
                r"\$\$|\$\((\w+)\)",
                lambda match: variables.get(match[1], match[0]) if match[1] else "$",
                each["value"],
            )
    return variables
