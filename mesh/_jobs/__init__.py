"""Submitted jobs: commands that run on the cluster, and outlive whoever submitted them."""
