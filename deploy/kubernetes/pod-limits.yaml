# NET_ADMIN takes the namespace out of Pod Security. Without this, whoever has the Role could make
# a pod that owns its node. It needs Kubernetes 1.30.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: geode-sandbox
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  variables:
    - name: contexts
      expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([]))
        .filter(c, has(c.securityContext)).map(c, c.securityContext)
  validations:
    - message: a pod here shares nothing with its node
      expression: >-
        !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false)
        && !object.spec.?hostIPC.orValue(false)
        && (object.spec.containers + object.spec.?initContainers.orValue([]))
        .all(c, !has(c.ports))
    - message: a pod here has no volume of its node's or of the cluster's
      expression: object.spec.?volumes.orValue([]).all(v, has(v.emptyDir) || has(v.projected))
    - message: a container here is not privileged
      expression: >-
        variables.contexts.all(s, !s.?privileged.orValue(false) && !has(s.procMount)
        && !has(s.seccompProfile) && !has(s.appArmorProfile) && !has(s.seLinuxOptions))
    - message: a container here has only the usual rights, and NET_ADMIN
      expression: >-
        variables.contexts.all(s, s.?capabilities.?add.orValue([]).all(name, name in
        ['AUDIT_WRITE', 'CHOWN', 'DAC_OVERRIDE', 'FOWNER', 'FSETID', 'KILL', 'MKNOD', 'NET_ADMIN',
        'NET_BIND_SERVICE', 'SETFCAP', 'SETGID', 'SETPCAP', 'SETUID', 'SYS_CHROOT']))
    - message: a pod here has the runtime's own confinement
      expression: >-
        object.spec.?securityContext.?seccompProfile.?type.orValue('') == 'RuntimeDefault'
        && !has(object.spec.securityContext.appArmorProfile)
        && !has(object.spec.securityContext.seLinuxOptions)
        && !has(object.spec.securityContext.sysctls)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: geode-sandbox
spec:
  policyName: geode-sandbox
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: geode-sandbox
