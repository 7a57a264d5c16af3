# All that the supervisor needs. To run it as yourself, add your user or group to the subjects.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: geode-sandbox
  namespace: geode-sandbox-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: geode-sandbox
  namespace: geode-sandbox
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, delete]
  # The channel.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # Why a pod is pending.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: geode-sandbox
  namespace: geode-sandbox
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: geode-sandbox
subjects:
  - kind: ServiceAccount
    name: geode-sandbox
    namespace: geode-sandbox-system
