# recurd beside an inference engine, on one GPU. It needs Kubernetes 1.34 and NVIDIA's DRA driver:
# the device plugin's nvidia.com/gpu cannot give one GPU to two containers, but a claim can.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: engine-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
---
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
      # The engine stops first. What is left of this is recurd's time to save every sequence.
      terminationGracePeriodSeconds: 600
      enableServiceLinks: false
      # One user for both containers, so that the engine may connect and attach.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      resourceClaims:
        - name: gpu
          resourceClaimTemplateName: engine-gpu
      initContainers:
        - name: recurd
          image: recurd:0.1.0 # from deploy/Dockerfile, in a registry of yours
          restartPolicy: Always # a sidecar: ready before the engine starts, and stopped after it
          env:
            - { name: RECURD_DEVICE, value: "cuda:0" }
            - { name: RECURD_DEVICE_MEMORY, value: 16Gi }
            - { name: RECURD_HOST_MEMORY, value: 16Gi }
          ports:
            - { name: recurd-metrics, containerPort: 7412 }
          startupProbe:
            httpGet: { path: /readyz, port: 7412 }
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: 7412 }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: 7412 }
            periodSeconds: 10
            timeoutSeconds: 3
          resources:
            claims:
              - name: gpu
            # The host tier, shared buffers, requests in flight with their replies, and 2 GiB more.
            requests: { cpu: "4", memory: 30Gi }
            limits: { memory: 30Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: socket, mountPath: /run/recurd }
            - { name: state, mountPath: /var/lib/recurd }
      containers:
        - name: engine
          image: engine:latest # yours
          env:
            - { name: RECURD_URL, value: /run/recurd/recurd.sock }
          resources:
            claims:
              - name: gpu
          volumeMounts:
            - { name: socket, mountPath: /run/recurd }
      volumes:
        - name: socket
          emptyDir: { medium: Memory, sizeLimit: 1Mi }
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOncePod]
        resources:
          requests:
            storage: 200Gi
