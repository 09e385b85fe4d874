# One query on a cluster that KubeRay starts for it and removes afterwards:
#
#   kubectl create secret generic raybp-storage --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f cluster/rayjob.yaml
#
# It needs KubeRay 1.6 or later, and an image of Ray with raybp installed in it.
# The cluster starts with no workers. The autoscaler adds a pod for each that raybp asks for, and replaces any
# that is preempted. Keep --resources within a pod's limits, less the 30% of memory that Ray's object store takes.
# The model and the result are in an object store, since the pods go when the job ends.
# KubeRay counts exit status 3 (not converged) as a failure; the result is there.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raybp-marginals
spec:
  entrypoint: >-
    raybp marginals s3://BUCKET/payments.raybp --workers 3 --resources CPU=4,memory=10GiB
    --output s3://BUCKET/payments-marginals.parquet
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # The head holds the driver and no shard.
        disable-usage-stats: "true"
      template:
        spec:
          restartPolicy: Never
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
        replicas: 0
        minReplicas: 0
        maxReplicas: 6  # Room for replacements, while pods that are being drained still count.
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: worker
                image: REGISTRY/raybp:0.1.0
                envFrom:
                  - secretRef: {name: raybp-storage}
                resources:
                  requests: {cpu: 4, memory: 16Gi}
                  limits: {cpu: 4, memory: 16Gi}
