# Engines that draft through pool.yaml. Set the image and the model.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  replicas: 4
  selector:
    matchLabels: {app: engine}
  template:
    metadata:
      labels: {app: engine}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: vllm
          image: vllm-dsparkd:0.1.0
          command: [vllm, serve, Qwen/Qwen3-4B]
          args:
            # An engine's share of a worker's slots.
            - --max-num-seqs=32
            # `pool` makes it one even while only a single worker is ready. With `drafter`, it starts while none is.
            - >-
              --speculative-config={"method": "dsparkd", "speculator_options": {"endpoint": "dsparkd-pool:18620",
              "pool": true, "key_file": "/etc/dsparkd/key", "drafter": "deepseek-ai/dspark_qwen3_4b_block7"}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {memory: 32Gi, nvidia.com/gpu: "1"}
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: key, mountPath: /etc/dsparkd, readOnly: true}
      volumes:
        - name: key
          secret: {secretName: dsparkd-key}
