apiVersion: v1
kind: Service
metadata:
  name: replay
spec:
  clusterIP: None  # Clients address each shard by name.
  publishNotReadyAddresses: true  # A cached "no such name" would delay a shard's return.
  selector: {app: replayline, role: replay}
  ports:
    - {name: replay, port: 8400}
---
# A StatefulSet restarts even a shard that exits with 0. After the run each shard restores its last
# checkpoint and idles, until you scale the set to 0.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: replay
spec:
  serviceName: replay
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: replayline, role: replay}
  template:
    metadata:
      labels: {app: replayline, role: replay}
    spec:
      terminationGracePeriodSeconds: 300  # Time for the last checkpoint.
      automountServiceAccountToken: false
      enableServiceLinks: false  # Their variables could pass for REPLAYLINE_* settings.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: replay
          image: replayline
          args: [serve, --config, /config/run.toml, --run-dir, /runs/run, --resume]
          envFrom:
            - configMapRef: {name: roles}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          ports:
            - {name: metrics, containerPort: 9400}
            - {name: replay, containerPort: 8400}
          readinessProbe:
            tcpSocket: {port: replay}
          startupProbe:
            tcpSocket: {port: replay}  # It opens once the checkpoint is restored.
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: runs, mountPath: /runs}
      volumes:
        - {name: config, configMap: {name: run}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: runs
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 12Gi}  # Two checkpoints, and a third being written.
