name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      # train.py is in timm's repository alone, and the tests of that script skip without it.
      TIMM_COMMIT: aa4b5850c1543fa488abf260f18390eda46cf85d
      TRAIN_SCRIPT_SHA256: f0bb70b9e1c8c576eb1f7beba9cb46953d01ec1308d68c59ec055a6266f76388
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Fetch timm's train.py
        run: |
          script="$RUNNER_TEMP/train.py"
          curl --fail --silent --show-error --output "$script" \
            "https://raw.githubusercontent.com/huggingface/pytorch-image-models/$TIMM_COMMIT/train.py"
          echo "$TRAIN_SCRIPT_SHA256  $script" | sha256sum --check
          echo "IGO_TIMM_TRAIN_SCRIPT=$script" >> "$GITHUB_ENV"
      - run: .ci/run
