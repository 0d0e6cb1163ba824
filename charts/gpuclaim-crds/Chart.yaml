apiVersion: v2
name: gpuclaim-crds
description: gpuclaim's API, and the roles that let tenants use it
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
