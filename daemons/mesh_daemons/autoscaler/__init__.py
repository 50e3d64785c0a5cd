"""`mesh-autoscaler`: turns waiting work into nodes, and drains those that are idle."""
