name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # GitHub's own runners have cgroup v2, so they cannot boot the end-to-end rig.
  checks:
    runs-on: ubuntu-24.04
    container:
      image: rust:1.95-bookworm
      options: --init
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run --no-e2e

  # Needs a runner of your own: Debian 12 booted with systemd.unified_cgroup_hierarchy=0, running as
  # root, with Rust and micromamba. Set the repository variable E2E_RUNNER to its label. Pull requests
  # are left out, since they would run a stranger's code as root.
  end-to-end:
    if: vars.E2E_RUNNER != '' && github.event_name != 'pull_request'
    runs-on: ${{ vars.E2E_RUNNER }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
