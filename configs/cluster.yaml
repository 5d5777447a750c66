# A cluster whose GPU workers scale up from none, so the pools are sized here.
data: {source: null}
backbone:
  name: vit_small_patch16_dinov3.lvd1689m   # needs Meta's licence: see docs/licences.md
cluster:
  actors: 8
  cpus_per_actor: 4     # decoding keeps these busy
  gpus_per_actor: 0.5
  trainers: 8
  cpus_per_trainer: 2
  gpus_per_trainer: 0.25
serve: {min_replicas: 2, max_replicas: 8, cpus_per_replica: 4, gpus_per_replica: 0.5}
