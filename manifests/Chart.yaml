apiVersion: v2
name: holdfast
description: Run Kubernetes nodes that sit behind NAT and go offline
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
