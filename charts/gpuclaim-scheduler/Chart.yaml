apiVersion: v2
name: gpuclaim-scheduler
description: The stock kube-scheduler, placing GPU pods with gpuclaim's controller as its extender
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
dependencies:
  - name: gpuclaim-lib
    version: 0.1.0
    repository: file://../gpuclaim-lib
