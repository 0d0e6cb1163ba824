apiVersion: v2
name: gpuclaim-controller
description: gpuclaim's controller, which books GPUs and lifts the scheduling gate
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
dependencies:
  - name: gpuclaim-lib
    version: 0.1.0
    repository: file://../gpuclaim-lib
