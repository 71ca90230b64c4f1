# Needs the KubeRay operator, the image in a registry that the cluster can pull from, and:
#   kubectl create configmap stream-engine --from-file=fleet.yaml
#   kubectl create secret generic stream-engine --from-literal=STREAM_ENGINE_TOKEN=... --from-literal=CAMERA_PASSWORD=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stream-engine
spec:
  accessModes: [ReadWriteOnce]  # only the head pod, where the supervisor runs, writes state and rows
  resources:
    requests: {storage: 20Gi}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: stream-engine
spec:
  entrypoint: >-
    stream-engine run --config /etc/stream-engine/fleet.yaml
    --state /data/state --output /data/rows.parquet --metrics-host 0.0.0.0 --ray auto
  backoffLimit: 1000000  # each retry builds a new cluster, which resumes from the volume
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}  # adapters go to the workers
      template:
        metadata:
          labels: {app: stream-engine}
        spec:
          securityContext: {fsGroup: 1000}
          containers:
            - name: head
              image: stream-engine:latest
              envFrom:
                - secretRef: {name: stream-engine}
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {memory: 6Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: fleet, mountPath: /etc/stream-engine}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: stream-engine}
            - name: fleet
              configMap: {name: stream-engine}
    workerGroupSpecs:
      - groupName: adapters
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: stream-engine:latest
                resources:
                  limits: {cpu: "4", memory: 8Gi}  # with the GPU image, add nvidia.com/gpu: 1
---
apiVersion: v1
kind: Service
metadata:
  name: stream-engine
spec:
  selector: {app: stream-engine}
  ports:
    - {name: web, port: 9108}
