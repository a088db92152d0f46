"""What the chart renders. It needs only Helm."""

import itertools
import json
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from pydantic.alias_generators import to_camel
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.serve.schema import ServeDeploySchema

from rollserve.core import limits
from rollserve.settings import Settings
from tests.support import programs
from tests.support.chart import (
    CHART,
    EXAMPLES,
    ROOT,
    HelmError,
    built_in_keys,
    environment,
    groups,
    render,
    service_spec,
)

VALUES = yaml.safe_load((CHART / "values.yaml").read_text())
IN_PLACE = {
    "replicas": 3,
    "minReplicas": 2,
    "maxReplicas": 9,
    "sequencesPerReplica": 7,
    "scaleDownIdleSeconds": 5,
    "ingressReplicas": 3,
}


def pod_settings(monkeypatch, **values):
    for name, value in environment(render(**values), "head").items():
        monkeypatch.setenv(name, value)
    return Settings()


def deployments(spec):
    config = ServeDeploySchema.parse_obj(yaml.safe_load(spec["serveConfigV2"]))
    return {each.name: each for each in config.applications[0].deployments}


def test_every_setting_is_a_value_with_the_services_default(monkeypatch):
    assert list(VALUES)[: len(Settings.model_fields)] == list(map(to_camel, Settings.model_fields))
    plain, found = Settings(model="org/model"), pod_settings(monkeypatch)
    different = {name for name, value in found if value != getattr(plain, name)}
    assert different == {
        "host",
        "api_key_file",
        "admin_key_file",
        "log_file",
        "engine_log_file",
        "store",
        "data_port",
    }
    reaching = {name.removeprefix("ROLLSERVE_").lower() for name in os.environ}
    missing = {to_camel(name) for name in Settings.model_fields.keys() - reaching}
    assert missing == {*IN_PLACE, *(name for name, value in VALUES.items() if value is None)} - {
        "apiKeyFile",
        "adminKeyFile",
        "store",
        "existingSecret",
        "queueName",
    }


def test_users_text_and_large_numbers_arrive_unchanged(monkeypatch):
    text = "a: b #\"'\n$(ROLLSERVE_AUTH) $$ {{ é"
    values = {"model": text, "servedModelName": "123", "revision": "true", "maxModelLen": 2_000_000}
    values |= {"engineArgs": {"kv_cache_memory_bytes": 2**35, "x": [text]}, "adminKey": "$(A)'\""}
    found = pod_settings(monkeypatch, **values)
    assert [getattr(found, name) for name in ("model", "served_model_name", "revision")] == [
        text,
        "123",
        "true",
    ]
    assert (found.max_model_len, found.engine_args) == (2_000_000, values["engineArgs"])
    assert built_in_keys(render(**values))["admin-key"] == values["adminKey"]


def test_the_schema_is_current():
    generate = runpy.run_path(str(ROOT / "helm/schema.py"))["generate"]
    assert generate() == (CHART / "values.schema.json").read_text(), "run make manifests"


def test_every_value_has_a_comment_and_a_place_in_the_schema():
    lines = (CHART / "values.yaml").read_text().splitlines()
    for above, line in itertools.pairwise(lines):
        assert not re.match(r" *\w+:", line) or above.lstrip().startswith("#"), line
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert schema["properties"].keys() == VALUES.keys() | {"global"}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"model": ""}, "model"),
        ({"maxReplica": 3}, "maxReplica"),
        ({"worker": {"nodeSelecter": {}}}, "nodeSelecter"),
        ({"tensorParallelSize": 0}, "tensorParallelSize"),
        ({"minReplicas": 5}, "minReplicas is above maxReplicas"),
        ({"replicas": 5}, "between minReplicas and maxReplicas"),
        ({"port": 9000}, "must differ"),
        ({"apiKey": "a", "adminKey": "a"}, "must differ"),
        ({"apiKey": "a", "existingSecret": "mine"}, "apiKey"),
        ({"auth": False, "adminKey": "a"}, "adminKey"),
        ({"store": "/some/folder"}, "store"),
        ({"store": "s3://b", "storeVolume": {"existingClaim": "c"}}, "existingClaim"),
        ({"modelCache": {"size": "1Gi", "existingClaim": "c"}}, "size"),
        ({"upgrade": {"spareGpus": False}, "replicas": 2}, "replicas"),
        ({"upgrade": {"spareGpus": False}}, "capacityTimeoutSeconds"),
        ({"worker": {"resources": {"limits": {"nvidia.com/gpu": 2}}}}, "tensorParallelSize"),
        ({"ingress": {"rest": {"tlsSecret": "tls"}}}, "host"),
        ({"monitoring": {"rules": True}}, "podMonitor"),
        ({"host": "::"}, "serves"),
    ],
)
def test_typos_and_impossible_values_are_refused_by_name(values, named):
    with pytest.raises(HelmError, match=named):
        render(**values)


def test_a_connection_stays_open_for_as_long_as_its_reader_may_pause():
    config = yaml.safe_load(service_spec(render())["serveConfigV2"])
    assert config["http_options"]["keep_alive_timeout_s"] == limits.READER_PAUSE_SECONDS


def test_scaling_changes_in_place_and_a_chart_version_changes_nothing(tmp_path):
    before, after = service_spec(render()), service_spec(render(**IN_PLACE))
    assert {key for key in before if before[key] != after[key]} == {"serveConfigV2"}
    found = deployments(after)
    scaling = found["Replica"].autoscaling_config
    names = "initial_replicas min_replicas max_replicas target_ongoing_requests downscale_delay_s"
    assert [*map(scaling.get, names.split()), found["Ingress"].num_replicas] == [*IN_PLACE.values()]

    bumped = shutil.copytree(CHART, tmp_path / "chart")
    (bumped / "Chart.yaml").write_text(
        (CHART / "Chart.yaml").read_text().replace("version: 0", "version: 9")
    )
    assert service_spec(render(bumped)) == before


@pytest.mark.parametrize(
    "change", [{"worker": {"tolerations": []}}, {"huggingFace": {"token": "new"}}]
)
def test_what_kuberay_would_not_pass_on_makes_a_new_cluster(change):
    before, after = (groups(service_spec(render(**each)))["gpu"] for each in ({}, change))
    assert before["template"]["metadata"] != after["template"]["metadata"]


@pytest.mark.parametrize("example", EXAMPLES)
def test_rays_autoscaler_finds_one_pod_for_each_replica(example):
    values = EXAMPLES[example]
    spec = service_spec(render(**values))
    cluster = {"metadata": {"name": "c", "namespace": "n"}, "spec": spec["rayClusterConfig"]}
    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]

    def capacity(name):
        options = deployments(spec)[name].ray_actor_options
        needs = options.resources | ({"GPU": options.num_gpus} if options.num_gpus else {})
        return {
            kind: {about["resources"].get(key, 0) / count for key, count in needs.items()}
            for kind, about in kinds.items()
        }

    serves = values.get("head", {}).get("serves", True)
    assert capacity("Replica") == {"headgroup": {0}, "gpu": {1}, "ingress": {0}}
    assert capacity("Ingress") == {"headgroup": {serves}, "gpu": {0}, "ingress": {1}}
    assert kinds["gpu"]["max_workers"] >= values["maxReplicas"]
    limits = groups(spec)["gpu"]["template"]["spec"]["containers"][0]["resources"]["limits"]
    gpus = None if example == "cpu" else str(values.get("tensorParallelSize", 1))
    assert limits.get("nvidia.com/gpu") == gpus


def test_a_new_cluster_starts_a_replica_unless_there_is_no_spare_gpu():
    def first(**values):
        scaling = deployments(service_spec(render(**values)))["Replica"].autoscaling_config
        return scaling.get("initial_replicas", scaling["min_replicas"])

    assert (first(), first(replicas=3), first(**EXAMPLES["one-gpu"])) == (1, 3, 0)


def test_pods_and_the_old_cluster_outlive_the_longest_rollout():
    spec = service_spec(render(longestRolloutSeconds=5000))
    assert spec["rayClusterDeletionDelaySeconds"] > 5000
    for group in ("gpu", "ingress"):
        assert groups(spec)[group]["template"]["spec"]["terminationGracePeriodSeconds"] > 5000


def test_only_a_volume_for_one_node_ties_the_heads_together():
    def head(**values):
        pod = groups(service_spec(render(**values)))["head"]["template"]["spec"]
        return "affinity" in pod, any(each["name"] == "store" for each in pod["volumes"])

    assert head() == (True, True)
    assert head(storeVolume={"accessMode": "ReadWriteMany"}) == (False, True)
    assert head(store="s3://bucket") == (False, False)


def test_the_manifests_are_those_of_the_chart(tmp_path):
    path = os.pathsep.join([str(Path(programs.find("helm")).parent), os.environ["PATH"]])
    subprocess.run(
        [ROOT / "manifests/render", tmp_path], env=os.environ | {"PATH": path}, check=True
    )
    for rendered in tmp_path.iterdir():
        kept = (ROOT / "manifests" / rendered.name).read_text()
        assert kept == rendered.read_text(), "run make manifests"
    image = "{repository}:{tag}".format(**VALUES["image"])
    assert f"image: {image}\n" in (ROOT / "manifests/trainer-job.yaml").read_text()


def test_the_image_and_the_chart_pin_what_the_package_does():
    project, locked = (
        (ROOT / "pyproject.toml").read_text(),
        (ROOT / "requirements/image-gpu.txt").read_text(),
    )
    ray, vllm = (
        re.search(rf'"{name}==([\d.]+)"', project)[1] for name in (r"ray\[serve\]", "vllm")
    )
    assert service_spec(render())["rayClusterConfig"]["rayVersion"] == ray
    assert f"ray{ray}" in VALUES["image"]["tag"]
    assert f"\nray=={ray} " in locked
    assert f"\nvllm=={vllm} " in locked
    assert f"\nvllm-cpu=={vllm} " in (ROOT / "requirements/image-cpu.txt").read_text()
    assert EXAMPLES["cpu"]["image"]["tag"] == VALUES["image"]["tag"].replace("cu126", "cpu")
    assert f'RELEASE = "{vllm}"' in (ROOT / "service/rollserve/engine/config.py").read_text()
