# One query on a cluster that KubeRay starts for it and removes afterwards:
#
#   kubectl create secret generic raybp-storage --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f cluster/rayjob.yaml
#
# It needs KubeRay 1.6 or later, and an image of Ray with raybp installed in it.
# The model and the result are in an object store, since the pods go when the job ends.
# KubeRay counts exit status 3 (not converged) as a failure; the result is there.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raybp-marginals
spec:
  entrypoint: >-
    raybp marginals s3://BUCKET/payments.raybp --address auto --workers 3
    --output s3://BUCKET/payments-marginals.parquet
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # The head holds the driver and no shard.
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              image: REGISTRY/raybp:0.1.0
              envFrom:
                - secretRef: {name: raybp-storage}
              resources:
                requests: {cpu: 2, memory: 8Gi}
                limits: {cpu: 2, memory: 8Gi}
    workerGroupSpecs:
      - groupName: shards
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: REGISTRY/raybp:0.1.0
                envFrom:
                  - secretRef: {name: raybp-storage}
                resources:
                  requests: {cpu: 4, memory: 16Gi}
                  limits: {cpu: 4, memory: 16Gi}
