# Put your own registry in place of registry.example.org/team, in both places. docs/kubernetes.md
# has the steps, and the two Secrets that this needs.
apiVersion: v1
kind: ConfigMap
metadata:
  name: geode-sandbox
  namespace: geode-sandbox-system
data:
  config.toml: |
    backend = "kubernetes"

    [kubernetes]
    namespace = "geode-sandbox"
    registry = "registry.example.org/team"

    [daemon]
    http = "0.0.0.0:8700"
    tls_cert = "/tls/tls.crt"
    tls_key = "/tls/tls.key"
    hosts = ["geode-sandbox.geode-sandbox-system.svc"]
---
apiVersion: v1
kind: Service
metadata:
  name: geode-sandbox
  namespace: geode-sandbox-system
spec:
  selector:
    app.kubernetes.io/name: geode-sandbox
  ports:
    - name: https
      port: 8700
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: geode-sandbox
  namespace: geode-sandbox-system
spec:
  serviceName: geode-sandbox
  # A session lives in one daemon's state folder, so a Service must not spread requests over two.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: geode-sandbox
  template:
    metadata:
      labels:
        app.kubernetes.io/name: geode-sandbox
    spec:
      serviceAccountName: geode-sandbox
      enableServiceLinks: false
      # Longer than daemon.drain_seconds, so that running turns can end.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        # Otherwise each start would open the token and the keys to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: daemon
          image: registry.example.org/team/daemon:1
          command: [sh, -c]
          args:
            - >-
              mkdir -p -m 700 "$GEODE_SANDBOX_HOME" &&
              install -m 600 /config/config.toml "$GEODE_SANDBOX_HOME" &&
              exec geode-sandbox serve
          env:
            - name: GEODE_SANDBOX_HOME
              value: /state/home
            - name: HOME
              value: /tmp
          envFrom:
            - secretRef:
                name: geode-sandbox-keys
          ports:
            - containerPort: 8700
          readinessProbe:
            httpGet:
              scheme: HTTPS
              port: 8700
              path: /healthz
              httpHeaders:
                - name: Host
                  value: localhost
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: config, mountPath: /config}
            - {name: tls, mountPath: /tls}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: geode-sandbox}
        - name: tls
          secret: {secretName: geode-sandbox-tls}
        - name: scratch
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
