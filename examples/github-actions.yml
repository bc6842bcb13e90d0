# Copy this into .github/workflows/. It needs a self-hosted runner with a GPU, and Python 3.11 or
# later with venv. Commit a first run's results folder as `baseline/`.
name: narrowbench

# A pull request from a fork would run a stranger's code on your machine, so there is no such trigger.
on:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * 1"  # Mondays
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
    if: github.event_name != 'schedule'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    outputs:
      site: ${{ steps.site.outcome }}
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
          if compgen -G "baseline/run.jsonl*" > /dev/null; then
            narrowbench compare baseline "$RUNNER_TEMP/results" --strict --format md >> "$GITHUB_STEP_SUMMARY"
          else
            echo "There is no baseline yet. Commit this run's artifact as baseline/." >> "$GITHUB_STEP_SUMMARY"
          fi

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results
          path: ${{ runner.temp }}/results

      # This run, the baseline, and any results that you have committed under published/.
      - name: Make the site
        if: ${{ !cancelled() }}
        run: |
          folders=("$RUNNER_TEMP/results")
          for folder in baseline published/*; do
            if compgen -G "$folder/run.jsonl*" > /dev/null; then folders+=("$folder"); fi
          done
          site="$RUNNER_TEMP/site"
          narrowbench report "${folders[@]}" --format html --out "$site"
          # One run has no index.
          [ -f "$site/index.html" ] || cp "$site/report.html" "$site/index.html"

      - uses: actions/upload-pages-artifact@v3
        id: site
        if: ${{ !cancelled() }}
        with:
          path: ${{ runner.temp }}/site

  # In the repository's settings, set the source of Pages to GitHub Actions. The site may be public
  # even if the repository is not, so delete this job if the results are private.
  pages:
    needs: benchmark
    if: ${{ !cancelled() && needs.benchmark.outputs.site == 'success' }}
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/deploy-pages@v4
        id: deploy

  # Measures the vendor's newest release against the default, on one card.
  upgrade:
    if: github.event_name != 'push'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    env:
      VENDOR: vllm
      OPTIONS: --suite fp8-gemm --rounds 3
    steps:
      - uses: actions/checkout@v4

      - name: Install
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet "$PACKAGE"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      - name: Look for a new release
        run: |
          narrowbench outdated --format json | python3 -c '
          import json, os, sys
          (found,) = (v for v in json.load(sys.stdin) if v["vendor"] == os.environ["VENDOR"])
          if found["error"]:
              sys.exit(found["error"])
          if found["outdated"]:
              print("OLD={vendor}-{default}\nNEW={environment}".format(**found))
          ' >> "$GITHUB_ENV"

      - name: Run both
        if: env.NEW
        run: |
          read -ra options <<< "$OPTIONS"
          narrowbench run "$OLD" "$NEW" "${options[@]}" --out "$RUNNER_TEMP/upgrade"

      - name: Compare them
        if: ${{ !cancelled() && env.NEW }}
        run: |
          results="$RUNNER_TEMP/upgrade"
          narrowbench compare "$results@$OLD" "$results@$NEW" --format md >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && env.NEW }}
        with:
          name: upgrade
          path: ${{ runner.temp }}/upgrade
