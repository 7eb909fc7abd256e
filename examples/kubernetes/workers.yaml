# Two workers behind smg. The image is your own: Python 3.11 with enginebay[transformers] and smg.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: worker
spec:
  serviceName: worker
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      containers:
        - name: worker
          image: enginebay:0.1.0
          command: [enginebay, serve]
          args:
            - --router
            - --addr=0.0.0.0:50051
            - --model=HuggingFaceTB/SmolLM2-135M-Instruct
            - --name=smol
            - --log-format=json
          ports:
            - {name: grpc, containerPort: 50051}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          # SERVING only once the model is loaded, which may take a download.
          startupProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            grpc: {port: 50051}
          livenessProbe:
            grpc: {port: 50051, service: enginebay.process}
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: worker
spec:
  clusterIP: None
  selector: {app: worker}
  ports:
    - {name: grpc, port: 50051}
---
# smg sends no token, so only the network keeps others from the workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: worker
spec:
  podSelector:
    matchLabels: {app: worker}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: gateway}
      ports:
        - port: 50051
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      containers:
        - name: gateway
          image: enginebay:0.1.0
          command: [smg, launch]
          args:
            - --host=0.0.0.0
            - --port=30000
            - --api-key=$(API_KEY)
            - --model-path=/from-worker
            - --health-check-interval-secs=5
            - --worker-urls
            - grpc://worker-0.worker:50051
            - grpc://worker-1.worker:50051
          env:
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: gateway, key: api-key}
          readinessProbe:
            httpGet: {path: /readiness, port: 30000}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: gateway}
  ports:
    - {name: http, port: 80, targetPort: 30000}
