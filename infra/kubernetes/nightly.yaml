apiVersion: batch/v1
kind: CronJob
metadata:
  name: faultline-nightly
spec:
  schedule: "0 1 * * *"
  concurrencyPolicy: Forbid   # a job that outlives its pod still holds the lock on the results
  startingDeadlineSeconds: 14400
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: submit
              image: faultline-cpu
              command: [ray, job, submit, "--address=http://faultline-head-svc:8265", --]
              args: [jobs/score_archive.py, $(ARCHIVE), --out=$(RESULTS), --config=cluster]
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
