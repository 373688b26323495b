apiVersion: v2
name: restride
description: Gets a model's weights into the form that a runtime wants, and keeps inference workers up to date with a trainer.
type: application
version: 0.3.0
appVersion: 0.3.0
# gRPC probes are stable from this version on.
kubeVersion: ">=1.27.0-0"
