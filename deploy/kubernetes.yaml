# Set the image, the drafter, --allow, the volume and the name of the RDMA resource to your cluster's.
# RoCE needs an address of the card itself, so the pod shares the node's network.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dsparkd
spec:
  # Two cannot share the port or the device. pool.yaml has several workers, over TCP.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: dsparkd
  template:
    metadata:
      labels:
        app: dsparkd
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      # The engine is given this node's address.
      nodeSelector:
        dsparkd/worker: "true"
      containers:
        - name: dsparkd
          image: dsparkd:0.1.0
          args:
            - serve
            - --listen=0.0.0.0:18620
            - --allow=10.0.0.0/24
            - --rdma=require
            - --drafter=dspark:/model
            - --threads=4
            - --metrics=0.0.0.0:18621
            # Narrow this to your nodes, which send the probes, and your Prometheus.
            - --metrics-allow=10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,100.64.0.0/10,169.254.0.0/16,127.0.0.1
          ports:
            - {name: drafts, containerPort: 18620}
            - {name: metrics, containerPort: 18621}
          resources:
            # Whole CPUs, with requests equal to limits, get cores of their own under the static CPU policy.
            limits:
              cpu: "4"
              memory: 8Gi
              rdma/hca_shared_devices_a: "1"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            # A pod cannot set its memlock limit, and only root keeps an added capability. If the node's runtime has
            # LimitMEMLOCK=infinity, remove both runAsUser and IPC_LOCK.
            runAsUser: 0
            capabilities:
              drop: [ALL]
              add: [IPC_LOCK]
          # Nothing listens until the model is loaded.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 330
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          volumeMounts:
            - {name: model, mountPath: /model, readOnly: true}
      volumes:
        - name: model
          hostPath: {path: /srv/models/drafter, type: Directory}
