# An rlx run on Kubernetes, through the KubeRay operator. docs/kubernetes.md says what to change, and what was checked.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rlx-shared
spec:
  accessModes: [ReadWriteMany]  # name a storageClassName that offers this, if the default one does not
  resources:
    requests:
      storage: 1Ti
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rlx-grpo-math
spec:
  # cluster.nodes is the workers' replicas, and cluster.gpus_per_node their nvidia.com/gpu.
  entrypoint: >-
    python -m rlx +recipe=grpo_math algorithm=async_grpo generation=vllm
    cluster=ray cluster.address=auto cluster.nodes=2 cluster.gpus_per_node=8
    run.dir=/shared/runs/grpo_math checkpoint.every=10
  backoffLimit: 3  # each retry gets a new Ray cluster, and resumes from the last checkpoint in run.dir
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # the image's, which constraints.txt pins
    authOptions:
      mode: token  # KubeRay makes a Secret with a random token, and gives it to each pod
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # so that rlx does not take the head for one of its nodes
        num-gpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: ray
              image: &image registry.example.com/rlx:latest
              # KubeRay runs this before `ray start`. Without the file, Ray probes the clouds' metadata servers.
              args: ["echo {} > ~/ray_bootstrap_config.yaml"]
              workingDir: &project /shared/project  # your recipes, data and reward code
              env: &variables
                - {name: HF_HOME, value: /shared/huggingface}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:9"}  # or Ray reports that it is off
              envFrom: &secrets
                - secretRef: {name: rlx-secrets, optional: true}  # such as HF_TOKEN and WANDB_API_KEY
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: rlx-shared}
            - name: shm  # for Ray's object store, NCCL and the engines; what they use counts as the pod's memory
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          disable-usage-stats: "true"
        template:
          spec:
            containers:
              - name: ray
                image: *image
                workingDir: *project
                env: *variables
                envFrom: *secrets
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                volumeMounts: *mounts
            volumes: *volumes
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
