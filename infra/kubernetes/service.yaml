# The API and the console, at faultline-online-serve-svc:8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: faultline-online
spec:
  serveConfigV2: |
    applications:
      - name: faultline
        import_path: faultline.cli.service:build
        args: {config: cluster}
  rayClusterConfig: {}   # kustomization.yaml copies it from cluster.yaml
