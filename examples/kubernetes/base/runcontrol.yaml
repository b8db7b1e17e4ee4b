apiVersion: apps/v1
kind: Deployment
metadata:
  name: runcontrol
spec:
  replicas: 2
  selector:
    matchLabels: {app: runcontrol}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: runcontrol}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # The preStop sleep, the drain, and 20 s to stop the runs that did not finish.
      terminationGracePeriodSeconds: 325
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: runcontrol}
      containers:
        - name: runcontrol
          image: my-agents:1
          env:
            - name: RUNCONTROL_DB
              valueFrom:
                secretKeyRef: {name: runcontrol-db, key: url}
            - {name: RUNCONTROL_TLS_CERT, value: /etc/runcontrol/tls/tls.crt}
            - {name: RUNCONTROL_TLS_KEY, value: /etc/runcontrol/tls/tls.key}
            - {name: RUNCONTROL_AUTH_FILE, value: /etc/runcontrol/callers/callers.toml}
            # The kubelet's gRPC probes speak no TLS.
            - {name: RUNCONTROL_HEALTH, value: "0.0.0.0:50052"}
            - {name: RUNCONTROL_METRICS, value: "0.0.0.0:9464"}
            - {name: RUNCONTROL_DRAIN, value: "300"}
            # Idle workers to keep ready. Their total follows from the memory limit below.
            - {name: RUNCONTROL_WORKERS, value: "4"}
            # MiB for one run, with its tools' processes. A run that takes more fails alone.
            - {name: RUNCONTROL_MAX_RUN_MEMORY, value: "1024"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            timeoutSeconds: 5
          lifecycle:
            # A draining replica refuses new runs, so the Service must have dropped it first.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            # Each run is a process, and 4 GiB hold about 100 of an ADK agent's. More are queued.
            # The server plans with the limit, so the request is the same.
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/runcontrol/tls, readOnly: true}
            - {name: callers, mountPath: /etc/runcontrol/callers, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tls
          secret: {secretName: runcontrol-tls}
        - name: callers
          secret: {secretName: runcontrol-callers}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: runcontrol
spec:
  selector: {app: runcontrol}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: runcontrol
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: runcontrol}
