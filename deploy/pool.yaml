# A pool of GPU workers over TCP. Set the image and the drafter, and make the key first:
#   kubectl create secret generic dsparkd-key --from-file=key=<(openssl rand -hex 32)
# Any two of the workers have places for 16 engines, so that many keep drafting through an upgrade.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dsparkd-pool
spec:
  replicas: 3
  # One at a time, and with no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # Engines must have learnt a new worker's address before the next worker goes.
  minReadySeconds: 30
  selector:
    matchLabels: {app: dsparkd-pool}
  template:
    metadata:
      labels: {app: dsparkd-pool}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: dsparkd
          image: dsparkd-gpu:0.1.0
          args:
            - serve
            - --listen=0.0.0.0:18620
            - --key-file=/etc/dsparkd/key
            - --drafter=torch:deepseek-ai/dspark_qwen3_4b_block7
            - --device=cuda
            - --max-engines=8
            - --max-slots=256
            - --metrics=0.0.0.0:18621
            # Narrow this to your nodes, which send the probes, and your Prometheus.
            - --metrics-allow=10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,100.64.0.0/10,169.254.0.0/16,127.0.0.1
          ports:
            - {name: drafts, containerPort: 18620}
            - {name: metrics, containerPort: 18621}
          resources:
            limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # Nothing listens until the drafter has been downloaded and loaded.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          volumeMounts:
            - {name: key, mountPath: /etc/dsparkd, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: key
          secret: {secretName: dsparkd-key, defaultMode: 0440}
        - name: cache
          emptyDir: {}
---
# Headless: the name has an address for each ready worker, and the clients choose.
apiVersion: v1
kind: Service
metadata:
  name: dsparkd-pool
spec:
  clusterIP: None
  selector: {app: dsparkd-pool}
  ports:
    - {name: drafts, port: 18620}
    - {name: metrics, port: 18621}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dsparkd-pool
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: dsparkd-pool}
