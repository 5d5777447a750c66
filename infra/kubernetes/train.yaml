# Runs once. To train again, delete it and apply again: only what changed is redone.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: faultline-train
spec:
  clusterSelector: {ray.io/cluster: faultline}
  entrypoint: jobs/train_all.py $IMAGES --config=cluster --promote
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submit
          image: faultline-cpu
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          envFrom:
            - configMapRef: {name: faultline}
          env:
            - name: RAY_AUTH_TOKEN
              valueFrom: {secretKeyRef: {name: faultline-ray, key: auth_token}}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
