# Needs KubeRay 1.6 or later, and the two secrets that docs/cluster.md creates.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: faultline
resources: [cluster.yaml, train.yaml, nightly.yaml, service.yaml]

images:
  - {name: faultline-cpu, newName: faultline, newTag: cpu}
  - {name: faultline-cuda, newName: faultline, newTag: cuda}

configMapGenerator:
  - name: faultline
    options: {disableNameSuffixHash: true}
    literals:
      - FAULTLINE_HOME=s3://plant/faultline
      - MLFLOW_TRACKING_URI=http://mlflow:5000
      - IMAGES=s3://plant/images
      - ARCHIVE=s3://plant/archive
      - RESULTS=s3://plant/results
      - RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=faultline.serving.ray_proxy.create_middleware

# Serving has a separate cluster with the same spec, so that no job can take its resources.
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.rayClusterConfig]
