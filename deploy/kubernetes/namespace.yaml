# For the sessions' pods, and nothing else: whoever may make pods here can read its Secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: geode-sandbox
  labels:
    # The init container closes the pod's network with NET_ADMIN, which `baseline` forbids. Nothing
    # else in the pod is beyond `baseline`. If your cluster enforces network-policy.yaml, use that.
    pod-security.kubernetes.io/enforce: privileged
---
# For the daemon, which holds the providers' keys.
apiVersion: v1
kind: Namespace
metadata:
  name: geode-sandbox-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
