"""The GCS: the cluster's directory of nodes, jobs, actors, placement groups and key-value data."""
