# Several engines, each with its own recurd, that hand conversations to each other through a bucket.
# See docs/guides/scaling.md, and sidecar.yaml for what the cluster needs. First:
#   kubectl create secret generic recurd-store --from-file=credentials=FILE
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: fleet-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
---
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
      resourceClaims:
        - { name: gpu, resourceClaimTemplateName: fleet-gpu }
      initContainers:
        - name: recurd
          image: recurd:0.1.0 # from deploy/Dockerfile, in a registry of yours
          restartPolicy: Always
          env:
            - { name: RECURD_STORE, value: "s3://my-bucket/recurd" }
            - { name: RECURD_STORE_AFTER, value: 10m }
            - { name: AWS_ENDPOINT_URL, value: "https://s3.example.invalid" } # yours
            - { name: AWS_REGION, value: us-east-1 }
            # A file, unlike a variable, can be rotated without a restart.
            - { name: AWS_SHARED_CREDENTIALS_FILE, value: /etc/store/credentials }
            - { name: RECURD_DEVICE, value: "cuda:0" }
            - { name: RECURD_DEVICE_MEMORY, value: 16Gi }
            - { name: RECURD_HOST_MEMORY, value: 16Gi }
            - { name: RECURD_DISK_SPACE, value: 180Gi } # recurd cannot see the volume's limit
            - { name: RECURD_KEEP_SAVES, value: "1" }
          # An outage of the store does not make it unready: sequences that are here go on.
          startupProbe:
            { httpGet: { path: /readyz, port: 7412 }, periodSeconds: 2, failureThreshold: 300 }
          readinessProbe: { httpGet: { path: /readyz, port: 7412 }, timeoutSeconds: 3 }
          livenessProbe: { httpGet: { path: /healthz, port: 7412 }, timeoutSeconds: 3 }
          resources:
            claims: [{ name: gpu }]
            requests: { cpu: "4", memory: 30Gi, ephemeral-storage: 200Gi }
            limits: { memory: 30Gi }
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
        - name: engine
          image: engine:latest # yours; it opens a conversation at each turn, and saves it to the store
          env: [{ name: RECURD_URL, value: /run/recurd/recurd.sock }]
          ports: [{ name: http, containerPort: 8000 }]
          resources:
            claims: [{ name: gpu }]
          volumeMounts: [{ name: socket, mountPath: /run/recurd }]
      volumes:
        - { name: socket, emptyDir: { medium: Memory, sizeLimit: 1Mi } }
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
