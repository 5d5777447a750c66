apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: faultline
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: faultline-ray}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
    securityContext: &restricted
      runAsNonRoot: true
      runAsUser: 1000
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}   # the head runs jobs' drivers, and no actor
    template:
      spec:
        volumes: &volumes
          - {name: spool, emptyDir: {}}   # online results that are not yet in the home
        containers:
          - name: head
            image: faultline-cpu
            securityContext: *restricted
            volumeMounts: &mounts
              - {name: spool, mountPath: /home/faultline/.local/state}
            envFrom: &settings
              - configMapRef: {name: faultline}
              - secretRef: {name: faultline}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: serve, containerPort: 8000}
            resources:
              requests: {cpu: "4", memory: 12Gi}
              limits: {cpu: "4", memory: 12Gi}
            readinessProbe:
              httpGet: {path: /api/gcs_healthz, port: 8265}
              timeoutSeconds: 5
            livenessProbe: &liveness
              httpGet: {path: /api/local_raylet_healthz, port: 52365}
              initialDelaySeconds: 60
              timeoutSeconds: 5
              failureThreshold: 12
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4   # configs/cluster.yaml fills these: two actors or four trainers on each
      rayStartParams: {}
      template:
        spec:
          volumes: *volumes
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: faultline-cuda
              securityContext: *restricted
              volumeMounts: *mounts
              envFrom: *settings
              resources:
                requests: {cpu: "8", memory: 24Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 24Gi, nvidia.com/gpu: "1"}
              # KubeRay adds the readiness probe, which under a RayService also checks the proxy.
              livenessProbe: *liveness
