# Every setting, at its default. A --config file and --set change only what they name.

data:
  source: demo          # what `train` reads without DATA; "demo" is the synthetic plant
  holdout: 0.1          # share of good images (at most 50) kept out of training, for the gate
  labels: {}            # how to read a directory, by name: see docs/inputs.md

# The sections from `method` to `decision` are the recipe. `categories` changes it for one:
#   categories: {bottle: {decision: {reject_rate: 0.005}}, parts-bin: {method: ocformer}}
categories: {}

method: mrft            # or ocformer

backbone:
  name: vit_small_patch14_reg4_dinov2.lvd142m   # any timm ViT
  weights: null         # a file or s3:// URI; null downloads from huggingface.co
  sha256: null          # refuse any other weights
  layers: [5, 7]        # blocks, from 0; later ones are not run

views:
  tokens: 784           # patches in the frame's grid
  size: 18              # longest side of a view, in patches
  overlap: 2            # patches that neighbouring views share
  keep_aspect: true
  smallest_defect: null # in the camera's pixels; makes the grid finer, up to the camera's own
  pooling: 0.5          # share of a token that is the mean of its 3×3 neighbourhood
  bits: null            # bits in use in 16-bit images; null takes them from the training images
  part_window: true     # spend the tokens on a small part on a plain background, in one pose

mrft:
  variant: slim         # or published: see paper.yaml
  members: 2            # each trains on part of the images and scores the rest; slim deploys one
  width: 32
  heads: 2
  feed_forward: 2
  steps: 300            # for each member, of one image each
  epochs: null          # replaces steps
  learning_rate: 0.004
  jitter: 0.5           # noise, as a share of a token's length
  swaps: 3              # blocks swapped in from other images at each step
  memory: 6144          # good tokens in the memory bank; at least 256 are kept
  layer_weights: null   # published variant: how its layers' maps are fused
  weight: 0.35          # slim variant: errors are divided by the MRFT's output to this power
  layout_weight: 0.7    # the local term has a weight of 1
  hue_weight: 1.0

ocformer:
  classifier: mlp       # or svm, kde
  tokens: 196           # patches that the backbone sees
  members: 3
  latent: 1000
  epochs: 15
  batch: 64
  learning_rate: 0.0001
  weight_decay: 0.0001
  noise_variance: 0.01

maps:
  upsample: 8           # map pixels along a token
  sigma: 1.5            # smoothing, in map pixels
  context: 0.0          # weight of a wide blur added to the map
  top_k: 450            # the score is the mean of this many highest map pixels
  region_fraction: 0.4  # a region leaves out what is below this fraction of a nearby peak

training:
  seed: 0
  max_images: 2000      # a fixed sample is learned from a larger set
  set_aside: 0.1        # largest share of "good" images that may be set aside as defective; 0 trusts all

decision:
  reject_rate: 0.01     # share of good parts that may be rejected
  review_rate: 0.05     # share that may be reviewed or rejected
  escape_rate: null     # share of defects that may pass; sets the review threshold from labelled defects
  reject_threshold: null  # your own, as a multiple of the one that reject_rate gives
  review_threshold: null  # in the same unit
  roi: null             # a mask image: only its white part is inspected
  roi_boxes: []         # or boxes, each [left, top, right, bottom] as shares of the frame
  min_defect_area: 0    # pixels; a smaller patch of the map does not count

runtime:
  engine: auto          # cuda if there is a GPU, else openvino; or torch, onnx
  threads: 0            # outside a cluster; 0 is every core
  float32: false        # never use bf16
  compile: false        # torch.compile on CUDA: slower to start, for long jobs

cluster:
  actors: 0             # for encoding and scoring; 0 fills the cluster as it stands
  cpus_per_actor: 1
  gpus_per_actor: null  # null is half a GPU if the cluster has any
  trainers: 0
  cpus_per_trainer: 1
  gpus_per_trainer: null
  shared_disk: false    # every node mounts the local paths in use
  start_timeout_seconds: 900   # how long a job waits for its workers' resources

archive:
  pattern: ""           # such as "{line}/{camera}/{date}/…"
  category: null        # such as "{line}-{camera}"; null is {category}, or the first directory
  error_share: 0.1      # the run fails if more of the new or changed images are errors
  local_up_to: 300      # this many files are scored without a cluster

gate:
  synthetic: 48         # images with painted defects
  significance: 0.05    # of the gate's statistical tests
  tolerance: 0.1        # share of painted or replayed images that may flip for the worse
  replay: null          # a results directory, whose newest images are replayed
  replay_images: 100

serve:
  min_replicas: 1
  max_replicas: 0       # 0 fills the cluster as it stands
  cpus_per_replica: 2
  gpus_per_replica: null
  loaded_models: 200    # in each replica; the least recently used gives way
  max_waiting: 64       # requests in a replica, before it answers 503
  max_megabytes: 512    # in a request
  max_images: 256       # in a request
  max_inflight_megabytes: 640   # in all the requests being received or processed
  upload_timeout_seconds: 10    # a stalled upload is dropped after this
  max_model_megabytes: 1024     # estimated memory of a replica's loaded models; the least recently used is unloaded
  max_passed_megabytes: 10240   # of stored images of online pass verdicts; the oldest are deleted, 0 stores none
  retention_days: 30    # of the images of online inspections
  window_days: 30       # of results in the console

parts:
  cameras: {}           # the views of one part, as {top: CATEGORY, side: CATEGORY}

notify:
  webhook: null         # a URL that receives drift, failed runs and refused promotions
