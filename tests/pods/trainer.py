"""A trainer's Job: it finds the service through Kubernetes, and checks it against PEFT."""

import sys

from transformers import AutoModelForCausalLM

import rollserve
from tests.support.models import assert_exact, with_adapter

if __name__ == "__main__":
    base = AutoModelForCausalLM.from_pretrained("/shown/model")
    for scheme in ("kube", "kube+grpc"):
        with rollserve.Client(f"{scheme}://{sys.argv[1]}") as client:
            version = client.push("job", model := with_adapter(base, seed=len(scheme)))
            groups = client.rollout([[5, 6], [7]], policy="job", n=2, max_tokens=8)
            assert_exact(model, groups, version)
