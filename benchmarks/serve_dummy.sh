#!/usr/bin/env bash
# Serves the Qwen3-30B-A3B shape with random weights and Qwen's own tokenizer and sampling defaults,
# then runs `warpdecode bench` against it: greedy, and then sampled. Arguments go to `bench`.
set -euo pipefail
cd "$(dirname "$0")/.."
port=${PORT:-8000}
model=$(mktemp -d)
cp tests/data/configs/Qwen3-Coder-30B-A3B-Instruct/*.json tests/data/qwen/tokenizer_config.json "$model"
gunzip --stdout tests/data/qwen/tokenizer.json.gz >"$model/tokenizer.json"

python -m warpdecode serve "$model" --load-format dummy --device cuda --port "$port" \
    --max-draft-tokens 0 2>"$model/log" &
server=$!
trap 'kill $server || true; wait $server || true; rm -r "$model"' EXIT
until grep --quiet Ready "$model/log"; do
    kill -0 $server || { cat "$model/log"; exit 1; }
    sleep 0.2
done
cat "$model/log"
echo "Ready after $SECONDS s. Greedy:"
python -m warpdecode bench "http://127.0.0.1:$port" --temperature 0 "$@"
echo "With the checkpoint's sampling defaults:"
python -m warpdecode bench "http://127.0.0.1:$port" "$@"
