# Trains on four GPUs under KubeRay. Put in your image and bucket, and keep the AWS_ variables in the secret `s3`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: offline-rl-job
data:
  job.yaml: |
    dataset: s3://your-bucket/datasets/your-version
    algorithm: cql
    resources: {learners: 4, device: cuda, wait: 600}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: offline-rl
spec:
  entrypoint: offline-rl train /jobs/job.yaml --out s3://your-bucket/runs/first --resume
  # Each retry goes on from the newest checkpoint.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: {runAsNonRoot: true}
          containers:
            - name: head
              image: your-registry/offline-rl:cuda
              envFrom:
                - secretRef: {name: s3}
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: job, mountPath: /jobs}
          volumes:
            - name: job
              configMap: {name: offline-rl-job}
    workerGroupSpecs:
      - groupName: learners
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: {runAsNonRoot: true}
            containers:
              - name: worker
                image: your-registry/offline-rl:cuda
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
