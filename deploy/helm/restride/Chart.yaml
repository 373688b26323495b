apiVersion: v2
name: restride
description: Gets tensors ready for the device that will run them.
type: application
version: 0.3.0
appVersion: 0.3.0
# gRPC probes are stable from this version on.
kubeVersion: ">=1.27.0-0"
