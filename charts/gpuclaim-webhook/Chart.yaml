apiVersion: v2
name: gpuclaim-webhook
description: gpuclaim's admission server, which pins GPU pods to the node of their claims
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
dependencies:
  - name: gpuclaim-lib
    version: 0.1.0
    repository: file://../gpuclaim-lib
