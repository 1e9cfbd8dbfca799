# vLLM with recurd beside it; see docs/guides/vllm.md. vLLM has the GPU, and the daemon keeps the
# checkpoints in host memory and on a volume. Both images are from deploy/Dockerfile.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: engine
spec:
  serviceName: engine
  replicas: 1
  selector:
    matchLabels:
      app: engine
  template:
    metadata:
      labels:
        app: engine
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7412"
    spec:
      # vLLM stops first. What is left of this is recurd's time to write what its disk lacks.
      terminationGracePeriodSeconds: 600
      enableServiceLinks: false
      # One user for both containers, so that vLLM may connect.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: recurd
          image: recurd:0.1.0 # in a registry of yours
          restartPolicy: Always # a sidecar: ready before vLLM starts, and stopped after it
          env:
            - { name: RECURD_DEVICE, value: cpu }
            - { name: RECURD_DEVICE_MEMORY, value: 1Gi }
            - { name: RECURD_HOST_MEMORY, value: 32Gi }
          ports:
            - { name: recurd-metrics, containerPort: 7412 }
          startupProbe:
            httpGet: { path: /readyz, port: 7412 }
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 300
          # It has no readiness probe, because vLLM serves without it.
          livenessProbe:
            httpGet: { path: /healthz, port: 7412 }
            periodSeconds: 10
            timeoutSeconds: 3
          resources:
            # Both memory tiers, shared buffers, requests in flight, and 2 GiB more.
            requests: { cpu: "8", memory: 47Gi }
            limits: { memory: 47Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: socket, mountPath: /run/recurd }
            - { name: state, mountPath: /var/lib/recurd }
      containers:
        - name: vllm
          image: recurd-vllm:0.1.0
          args:
            - Qwen/Qwen3.5-9B
            - '--additional-config={"recurd_kernels": true}'
            - '--kv-transfer-config={"kv_connector": "RecurdConnector", "kv_role": "kv_both"}'
          ports:
            - { name: http, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /health, port: http }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: socket, mountPath: /run/recurd }
            - { name: home, mountPath: /home/recurd }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: socket
          emptyDir: { medium: Memory, sizeLimit: 1Mi }
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 4Gi }
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOncePod]
        resources:
          requests:
            storage: 200Gi
    - metadata:
        name: home # the weights, and vLLM's compiled kernels
      spec:
        accessModes: [ReadWriteOncePod]
        resources:
          requests:
            storage: 50Gi
