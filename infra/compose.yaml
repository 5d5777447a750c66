# Ray, MLflow on PostgreSQL, and S3, on one machine's CPUs. docs/cluster.md has the commands.
name: faultline

x-keys: &keys
  AWS_ACCESS_KEY_ID: faultline
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it to a long random string}

x-node: &node
  image: faultline:cpu
  pull_policy: never   # the service `bucket` builds it
  environment: &environment
    <<: *keys
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_DEFAULT_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"
    FAULTLINE_HOME: s3://plant/faultline
    MLFLOW_TRACKING_URI: http://mlflow:5000
    FAULTLINE_TOKEN: ${FAULTLINE_TOKEN:?set it to a long random string}
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random string}

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a long random string}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck: {test: [CMD, pg_isready, -U, mlflow], interval: 5s, retries: 20}

  s3:
    image: chrislusf/seaweedfs
    command: [server, -s3, -dir=/data, -master.telemetry=false]
    environment: *keys
    volumes: [s3:/data]
    ports: ["127.0.0.1:8333:8333"]

  bucket:
    <<: *node
    build: {context: .., dockerfile: infra/Dockerfile}
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('plant', exist_ok=True)"]
    restart: on-failure
    depends_on: [s3]

  mlflow:
    <<: *node
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
      - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
      - --artifacts-destination=s3://plant/mlflow
    environment:
      <<: *environment
      PGPASSWORD: ${POSTGRES_PASSWORD}
    ports: ["127.0.0.1:5000:5000"]
    healthcheck: {test: [CMD, wget, -qO-, "http://127.0.0.1:5000/health"], interval: 5s, retries: 30}
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  head:
    <<: *node
    command: [ray, start, --head, --block, --num-cpus=0, --dashboard-host=0.0.0.0]
    shm_size: 2gb
    volumes: [spool:/home/faultline/.local/state]
    ports: ["127.0.0.1:8265:8265", "127.0.0.1:8000:8000"]
    healthcheck: {test: [CMD, wget, -qO-, "http://127.0.0.1:8265/api/gcs_healthz"], interval: 5s, retries: 30}
    depends_on:
      mlflow: {condition: service_healthy}

  worker:
    <<: *node
    command: [ray, start, --address=head:6379, --block]
    shm_size: 2gb
    volumes: [spool:/home/faultline/.local/state]
    depends_on:
      head: {condition: service_healthy}

  serve:
    <<: *node
    command: [ray, job, submit, --address=http://head:8265, --, jobs/serve.py, --host=0.0.0.0]
    depends_on: [worker]

volumes:
  postgres:
  s3:
  spool:
