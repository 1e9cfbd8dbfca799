# Several vLLMs, each with its own recurd, that hand conversations to each other through a bucket.
# See docs/guides/scaling.md, and sidecar.yaml for the images. First:
#   kubectl create secret generic recurd-store --from-file=credentials=FILE
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fleet
spec:
  replicas: 3
  # An old pod drains before its successor needs the GPU.
  strategy:
    rollingUpdate: { maxUnavailable: 1, maxSurge: 0 }
  selector:
    matchLabels: { app: fleet }
  template:
    metadata:
      labels: { app: fleet }
    spec:
      # A drain uploads what the store lacks: at 500 MiB/s, this is time for 250 GiB.
      terminationGracePeriodSeconds: 600
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001 }
      initContainers:
        - name: recurd
          image: recurd:0.1.0
          restartPolicy: Always
          env:
            - { name: RECURD_STORE, value: "s3://my-bucket/recurd" }
            - { name: AWS_ENDPOINT_URL, value: "https://s3.example.invalid" } # yours
            - { name: AWS_REGION, value: us-east-1 }
            # A file, unlike a variable, can be rotated without a restart.
            - { name: AWS_SHARED_CREDENTIALS_FILE, value: /etc/store/credentials }
            - { name: RECURD_DEVICE, value: cpu }
            - { name: RECURD_DEVICE_MEMORY, value: 1Gi }
            - { name: RECURD_HOST_MEMORY, value: 32Gi }
            - { name: RECURD_DISK_SPACE, value: 180Gi } # recurd cannot see the volume's limit
          # It has no readiness probe, because vLLM serves without it.
          startupProbe:
            { httpGet: { path: /readyz, port: 7412 }, periodSeconds: 2, failureThreshold: 300 }
          livenessProbe: { httpGet: { path: /healthz, port: 7412 }, timeoutSeconds: 3 }
          resources:
            requests: { cpu: "8", memory: 47Gi, ephemeral-storage: 200Gi }
            limits: { memory: 47Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: socket, mountPath: /run/recurd }
            - { name: state, mountPath: /var/lib/recurd }
            - { name: store-keys, mountPath: /etc/store, readOnly: true }
      containers:
        - name: vllm
          image: recurd-vllm:0.1.0
          args:
            - Qwen/Qwen3.5-9B
            - '--additional-config={"recurd_kernels": true}'
            - '--kv-transfer-config={"kv_connector": "RecurdConnector", "kv_role": "kv_both"}'
          ports: [{ name: http, containerPort: 8000 }]
          readinessProbe: { httpGet: { path: /health, port: http } }
          resources:
            requests: { ephemeral-storage: 50Gi }
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: socket, mountPath: /run/recurd }
            - { name: home, mountPath: /home/recurd }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: socket, emptyDir: { medium: Memory, sizeLimit: 1Mi } }
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 4Gi } }
        - { name: home, emptyDir: { sizeLimit: 50Gi } }
        - { name: state, emptyDir: { sizeLimit: 200Gi } } # it goes with the pod
        - { name: store-keys, secret: { secretName: recurd-store, defaultMode: 0440 } }
---
# Headless, so that a proxy sees each pod and can hash the conversation's id over them.
apiVersion: v1
kind: Service
metadata:
  name: fleet
spec:
  clusterIP: None
  selector: { app: fleet }
  ports: [{ name: http, port: 8000, targetPort: http }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fleet
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: fleet }
