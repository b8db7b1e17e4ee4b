apiVersion: apps/v1
kind: Deployment
metadata:
  name: runcontrol
spec:
  template:
    metadata:
      labels:
        sidecar.istio.io/inject: "true"
      annotations:
        # The sidecar carries the streams and the database's connections. As a native sidecar it starts before
        # the server and is ended as soon as the server has exited, however long or short the drain was.
        # This needs Istio 1.24 and Kubernetes 1.29, or later ones.
        sidecar.istio.io/nativeSidecar: "true"
    spec:
      containers:
        - name: runcontrol
          env:
            - {name: RUNCONTROL_TRUST_NETWORK, value: "1"}
            - {name: RUNCONTROL_TLS_CERT, $patch: delete}
            - {name: RUNCONTROL_TLS_KEY, $patch: delete}
          volumeMounts:
            - {mountPath: /etc/runcontrol/tls, $patch: delete}
      volumes:
        - {name: tls, $patch: delete}
