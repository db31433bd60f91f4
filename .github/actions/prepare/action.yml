name: Prepare the runner
description: Python, user namespaces, disk space, Docker's storage and a browser. What follows runs without root.

inputs:
  python:
    description: The version of Python
    required: true

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python }}
    - name: Allow user namespaces, which Ubuntu denies to programs without an AppArmor profile
      shell: bash
      run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
    - name: Make room for images
      shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet
    - name: Use overlay2, without which each diff in a container scans all files
      shell: bash
      run: |
        if [ "$(docker info --format '{{.Driver}}')" != overlay2 ]; then
          echo '{"storage-driver": "overlay2", "features": {"containerd-snapshotter": false}}' |
            sudo tee /etc/docker/daemon.json
          sudo systemctl restart docker
        fi
    - name: Use the runner's Chrome, since Ubuntu's chromium is a snap that cannot read /tmp
      shell: bash
      run: |
        chrome=$(command -v google-chrome)
        mkdir "$RUNNER_TEMP/browser"
        ln -s "$chrome" "$RUNNER_TEMP/browser/chromium"
        echo "$RUNNER_TEMP/browser" >> "$GITHUB_PATH"
