# LocalAI's backend gallery for Enginebay. `make gallery REPOSITORY=HOST/PATH` fills in the
# repository and the version. An entry with `capabilities` installs the variant for the machine.
# LocalAI filters and ranks the variants by the words cpu, cuda and rocm in their names.

- &transformers
  name: enginebay
  alias: enginebay
  description: Enginebay with its embedded engine, in place of the transformers backend.
  license: mit
  version: "${VERSION}"
  tags: [text-to-text, multimodal, embeddings, rerank]
  capabilities:
    default: cpu-enginebay
    nvidia: cuda12-enginebay
    nvidia-cuda-12: cuda12-enginebay
    nvidia-cuda-13: cuda13-enginebay
    amd: rocm-enginebay
- <<: *transformers
  name: cpu-enginebay
  uri: oci://${REPOSITORY}:${VERSION}-cpu-enginebay
- <<: *transformers
  name: cuda12-enginebay
  uri: oci://${REPOSITORY}:${VERSION}-cuda12-enginebay
- <<: *transformers
  name: cuda13-enginebay
  uri: oci://${REPOSITORY}:${VERSION}-cuda13-enginebay
- <<: *transformers
  name: rocm-enginebay
  uri: oci://${REPOSITORY}:${VERSION}-rocm-enginebay
- <<: *transformers
  name: gguf-enginebay
  description: Enginebay without torch, for GGUF text and embedding models on a CPU.
  tags: [text-to-text, embeddings, rerank]
  uri: oci://${REPOSITORY}:${VERSION}-gguf-enginebay

- &vllm
  <<: *transformers
  name: enginebay-vllm
  alias: enginebay-vllm
  description: Enginebay on vLLM. It needs an NVIDIA driver of 580 or later.
  capabilities:
    nvidia: cuda13-enginebay-vllm
    nvidia-cuda-13: cuda13-enginebay-vllm
- <<: *vllm
  name: cuda13-enginebay-vllm
  uri: oci://${REPOSITORY}:${VERSION}-cuda13-enginebay-vllm

- &sglang
  <<: *transformers
  name: enginebay-sglang
  alias: enginebay-sglang
  description: Enginebay on SGLang. It needs an NVIDIA driver of 580 or later, and the CUDA 13 toolkit.
  capabilities:
    nvidia: cuda13-enginebay-sglang
    nvidia-cuda-13: cuda13-enginebay-sglang
- <<: *sglang
  name: cuda13-enginebay-sglang
  uri: oci://${REPOSITORY}:${VERSION}-cuda13-enginebay-sglang
