apiVersion: v2
name: gpuclaim
description: GPU reservations for Kubernetes, with all components in one release
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
# charts/ links to these, so a checkout installs without `helm dependency build`. Where the links are
# dropped, Flux and Argo CD fetch them from `repository`.
dependencies:
  # For the services' charts: those tools fetch no dependency of a dependency.
  - name: gpuclaim-lib
    version: 0.1.0
    repository: file://../gpuclaim-lib
  - name: gpuclaim-crds
    alias: crds
    version: 0.1.0
    repository: file://../gpuclaim-crds
    condition: crds.enabled
  - name: gpuclaim-webhook
    alias: webhook
    version: 0.1.0
    repository: file://../gpuclaim-webhook
    condition: webhook.enabled
  - name: gpuclaim-controller
    alias: controller
    version: 0.1.0
    repository: file://../gpuclaim-controller
    condition: controller.enabled
  - name: gpuclaim-scheduler
    alias: scheduler
    version: 0.1.0
    repository: file://../gpuclaim-scheduler
    condition: scheduler.enabled
  - name: gpuclaim-agent
    alias: agent
    version: 0.1.0
    repository: file://../gpuclaim-agent
    condition: agent.enabled
