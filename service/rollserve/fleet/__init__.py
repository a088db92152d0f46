"""Ray: the deployments, the registry actor and the local cluster. Private."""
