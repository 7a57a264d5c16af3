# These do nothing unless the cluster's network plug-in enforces them. The channel is an exec, and
# allowed hosts are reached through it, so a pod needs no traffic at all.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-all
  namespace: geode-sandbox
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# For `--network open`. Such pods still cannot be reached, by each other or by anything else.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: open
  namespace: geode-sandbox
spec:
  podSelector:
    matchLabels:
      geode-sandbox.network: open
  policyTypes: [Egress]
  egress:
    - {}
