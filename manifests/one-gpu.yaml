# Rendered from helm/rollserve/examples/one-gpu.yaml by `make manifests`.
# It needs the Secret rollserve-keys; see docs/kubernetes.md.
