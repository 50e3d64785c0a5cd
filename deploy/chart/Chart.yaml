apiVersion: v2
name: mesh
description: A mesh cluster, with its dashboard and autoscaler
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
