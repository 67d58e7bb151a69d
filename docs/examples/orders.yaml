apiVersion: apps/v1
kind: StatefulSet # each copy keeps its own SQLite file; without one, use a Deployment
metadata:
  name: orders
spec:
  serviceName: orders-pods
  replicas: 2
  selector:
    matchLabels: {app: orders}
  template:
    metadata:
      labels: {app: orders}
    spec:
      containers:
        - name: orders
          image: orders:1.0
          command: [python, orders.py] # no shell, which would keep SIGTERM to itself
          env:
            - {name: HOST, value: "0.0.0.0"} # probes come to the pod's address
            - {name: PORT, value: "8000"}
            - {name: PROBE_PORT, value: "8001"}
            - {name: ORDERS_DB, value: /data/orders.db}
          ports:
            - containerPort: 8000
          readinessProbe: # being polled, the program serves on after SIGTERM while requests come
            httpGet: {path: /readyz, port: 8001}
            periodSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /livez, port: 8001}
            periodSeconds: 10
            failureThreshold: 3
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: orders-pods
spec:
  clusterIP: None # headless, as a StatefulSet's serviceName must be
  selector: {app: orders}
  ports:
    - {port: 8000, targetPort: 8000}
---
apiVersion: v1
kind: Service
metadata:
  name: orders # for clients
spec:
  selector: {app: orders}
  ports:
    - {port: 80, targetPort: 8000}
