# Two nodes of eight GPUs, with one server on each. Push the image to your registry, name it below,
# and then:
#
#   kubectl create secret generic warpdecode --from-literal=api-key=$(openssl rand -hex 24)
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: warpdecode
spec:
  serviceName: warpdecode-pods
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: warpdecode}
  template:
    metadata:
      labels: {app: warpdecode}
    spec:
      enableServiceLinks: false  # Or the Service would set WARPDECODE_PORT to a URL.
      terminationGracePeriodSeconds: 150  # Above the preStop sleep plus --shutdown-timeout.
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: warpdecode
          image: registry.example.com/warpdecode
          args: [Qwen/Qwen3.6-35B-A3B-FP8, --data-parallel-size, auto, --shutdown-timeout, "120"]
          env:
            - name: WARPDECODE_API_KEY
              valueFrom:
                secretKeyRef: {name: warpdecode, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "16", memory: 512Gi}
            limits: {nvidia.com/gpu: 8, memory: 512Gi}  # The host cache stays within this memory.
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}  # For NCCL, with --tensor-parallel-size.
          startupProbe:  # An hour, for a first download.
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:  # For the HTTP process. It watches the engines itself.
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:  # It serves on until the Services and routers have heard that it is leaving.
              sleep: {seconds: 10}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
---
# For a router: the pods are warpdecode-0.warpdecode-pods, warpdecode-1.warpdecode-pods and so on.
apiVersion: v1
kind: Service
metadata:
  name: warpdecode-pods
spec:
  clusterIP: None
  selector: {app: warpdecode}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Without a router: each client's address stays on one pod, and so on its prefix cache.
apiVersion: v1
kind: Service
metadata:
  name: warpdecode
spec:
  sessionAffinity: ClientIP
  selector: {app: warpdecode}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warpdecode
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: warpdecode}
