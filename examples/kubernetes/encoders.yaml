# Two vision encoders for SGLang servers that carry the label `app: prefill`. Give those
#   encoder_urls: ["grpc://encoder-0.encoder:50051", "grpc://encoder-1.encoder:50051"]
# and their own pod's address as SGLANG_HOST_IP. The image is your own, with enginebay[transformers].
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: encoder
spec:
  serviceName: encoder
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: encoder}
  template:
    metadata:
      labels: {app: encoder}
    spec:
      containers:
        - name: encoder
          image: enginebay:0.1.0
          command: [enginebay, serve]
          args:
            - --encoder
            - --addr=0.0.0.0:50051
            - --model=Qwen/Qwen2.5-VL-3B-Instruct
            - --option=encoder_destinations:caller
            - --log-format=json
          ports:
            - {name: grpc, containerPort: 50051}
          resources:
            limits: {nvidia.com/gpu: 1}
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
  name: encoder
spec:
  clusterIP: None
  selector: {app: encoder}
  ports:
    - {name: grpc, port: 50051}
---
# SGLang sends no token, so only the network keeps others from the encoders.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: encoder
spec:
  podSelector:
    matchLabels: {app: encoder}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: prefill}
      ports:
        - port: 50051
