name: Prepare
description: Python, room on the disk, and the caches of packages and models

inputs:
  name:
    description: Jobs of one name share their caches
    required: true

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - uses: astral-sh/setup-uv@v6
      with:
        enable-cache: true
        cache-suffix: ${{ inputs.name }}
        cache-dependency-glob: |
          pyproject.toml
          **/requirements.txt
    - uses: actions/cache@v4
      with:
        path: ~/.cache/huggingface/hub
        key: models-${{ inputs.name }}-${{ hashFiles('tests/checkpoints.py') }}
        restore-keys: models-
    - name: Make room for three engines
      shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
    - name: Allow the namespaces of `make test-fleet`
      shell: bash
      run: sudo sysctl --ignore kernel.apparmor_restrict_unprivileged_userns=0
