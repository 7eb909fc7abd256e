# docker compose -f deploy/compose.yaml up localai    LocalAI with Enginebay, on port 8080
# docker compose -f deploy/compose.yaml up server     Enginebay alone, serving $MODEL on port 8000
# For an NVIDIA GPU, add -f deploy/compose.nvidia.yaml.
name: enginebay

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args:
    ENGINE: ${ENGINE:-transformers}
    VARIANT: ${VARIANT:-cpu}
    LOCALAI_IMAGE:

services:
  localai:
    profiles: [localai]
    build:
      <<: *build
      target: localai
    init: true
    restart: unless-stopped
    ports: ["127.0.0.1:8080:8080"]
    environment:
      ENGINEBAY_CACHE_DIR: /data/enginebay
      HF_TOKEN:
      LOCALAI_API_KEY:
    volumes:
      - ${MODELS_DIR:-models}:/models
      - backends:/backends
      - configuration:/configuration
      - localai-data:/data

  server:
    profiles: [server]
    build:
      <<: *build
      target: server
    command: ["${MODEL:-ibm-granite/granite-4.0-350m}"]
    init: true
    restart: unless-stopped
    ports: ["127.0.0.1:8000:8000"]
    environment:
      HF_TOKEN:
      LOCALAI_GRPC_AUTH_TOKEN: # The API key that clients must send.
    volumes:
      - server-data:/data

volumes:
  models:
  backends:
  configuration:
  localai-data:
  server-data:
