#!/usr/bin/env bash
# Serves the Qwen3-30B-A3B shape with random weights and Qwen's own tokenizer and sampling defaults,
# then runs `warpdecode bench` against it: greedy and sampled, with 1 client and with 32.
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
echo "Ready after $SECONDS s."

bench() { python -m warpdecode bench "http://127.0.0.1:$port" "$@"; }
# With their prompts cached, the 32 start together, and no prefill holds up a stream.
crowd=(--concurrency 32 --num-requests 32 --seed 1)
bench "${crowd[@]}" --max-tokens 1 >/dev/null
echo "Greedy:"
bench --num-requests 3 --temperature 0
bench "${crowd[@]}" --max-tokens 128 --temperature 0
echo "With the checkpoint's sampling defaults:"
bench --num-requests 3
bench "${crowd[@]}" --max-tokens 128
