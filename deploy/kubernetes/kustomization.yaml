# `kubectl apply -k deploy/kubernetes`. The daemon is separate, since it needs your own values.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - rbac.yaml
  - pod-limits.yaml
  - network-policy.yaml
