# Copy this into .github/workflows/. It needs a self-hosted runner with a GPU, and Python 3.11 or
# later with venv. Commit a first run's results folder as `baseline/`.
name: narrowbench

# A pull request from a fork would run a stranger's code on your machine, so there is no such trigger.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

env:
  # What pip installs: a path, a wheel, or git+URL@COMMIT.
  PACKAGE: .
  # Three rounds give the intervals that a comparison needs. Noisy cells get up to three more.
  OPTIONS: vllm --suite fp8-gemm --rounds 3

jobs:
  benchmark:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4

      - name: Install
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet "$PACKAGE"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      - name: Run
        run: |
          read -ra options <<< "$OPTIONS"
          narrowbench run "${options[@]}" --out "$RUNNER_TEMP/results"

      # A wrong kernel fails the step above, and the summary should still say which.
      # With --strict, a cell of the baseline that this run lacks fails the job too.
      - name: Compare with the baseline
        if: ${{ !cancelled() }}
        run: |
          if [ -f baseline/run.jsonl ] || [ -f baseline/run.jsonl.gz ]; then
            narrowbench compare baseline "$RUNNER_TEMP/results" --strict --format md >> "$GITHUB_STEP_SUMMARY"
          else
            echo "There is no baseline yet. Commit this run's artifact as baseline/." >> "$GITHUB_STEP_SUMMARY"
          fi

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results
          path: ${{ runner.temp }}/results
