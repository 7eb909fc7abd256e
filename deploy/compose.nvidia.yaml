# Gives the services of compose.yaml the machine's NVIDIA GPUs. It needs NVIDIA's container toolkit.
x-nvidia: &nvidia
  build:
    args:
      VARIANT: ${VARIANT:-cuda13}
      LOCALAI_IMAGE: ${LOCALAI_IMAGE:-localai/localai:latest-gpu-nvidia-cuda-13}
  shm_size: 2gb # vLLM's and SGLang's processes talk through shared memory.
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  localai: *nvidia
  server: *nvidia
