apiVersion: v2
name: gpuclaim-agent
description: gpuclaim's node agent, which reports GPU inventory and health
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
dependencies:
  - name: gpuclaim-lib
    version: 0.1.0
    repository: file://../gpuclaim-lib
