"""What vLLM's and SGLang's flags mean here. `--flag=*` takes any value, and `--flag=x` only x."""

# "same": it becomes the text, with its value for {}. "ignored": it cannot change replies, and the
# text is logged. "refused": the text says what to do instead. "drafts": as "same", for the count of
# tokens in its JSON.
_TABLE = {
    ("same", "--tensor-parallel-size={}"): "--tp=* --tp-size=*",
    ("same", "--data-parallel-size={}"): "--dp=* --dp-size=*",
    ("same", "--max-model-len={}"): "--context-length=*",
    ("same", "--gpu-memory-utilization={}"): "--mem-fraction-static=*",
    ("same", "--max-num-seqs={}"): "--max-running-requests=*",
    ("same", "--enforce-eager"): "--disable-cuda-graph",
    ("same", "--no-enable-prefix-caching"): "--disable-radix-cache",
    ("same", "--quantization={}"): "-q=*",
    ("same", "--hf-overrides={}"): "--json-model-override-args=*",
    ("same", '--hf-overrides={"rope_scaling": {}}'): "--rope-scaling=*",
    ("same", "--kv-cache-dtype=fp8"): "--kv-cache-dtype=fp8_e4m3",
    ("same", "--kv-cache-dtype=auto"): "--kv-cache-dtype=bfloat16 --kv-cache-dtype=bf16",
    ("same", "--quantization=nvfp4"): "--quantization=modelopt_fp4",
    ("same", "--tool-call-parser=hermes"): "--tool-call-parser=qwen --tool-call-parser=qwen25",
    ("same", "--reasoning-parser=deepseek_r1"): "--reasoning-parser=deepseek-r1",
    ("drafts", "--max-draft-tokens={}"): "--speculative-config=* -sc=*",
    ("ignored", "the checkpoint says how it is quantised"): """--quantization=modelopt
        --quantization=compressed-tensors""",
    ("ignored", "it is always on"): """--enable-auto-tool-choice --enable-reasoning
        --language-model-only --enable-chunked-prefill --async-scheduling --enable-metrics
        --enable-prompt-tokens-details --enable-request-id-headers --generation-config=auto
        --tokenizer-mode=auto""",
    ("ignored", "a checkpoint's code is never run"): "--trust-remote-code",
    ("ignored", "each request logs one line, without its text"): """--disable-log-requests
        --enable-log-requests --disable-log-stats --disable-uvicorn-access-log
        --uvicorn-log-level=* --max-log-len=*""",
    ("ignored", "a checkpoint's MTP head and lookup draft, up to --max-draft-tokens"): """
        --speculative-algorithm=* --speculative-algo=*
        --speculative-num-steps=* --speculative-eagle-topk=* --speculative-num-draft-tokens=*""",
    ("ignored", "each engine holds every expert, sharded by --tensor-parallel-size"): """
        --enable-expert-parallel --enable-eplb --all2all-backend=* -ep --ep=* --ep-size=*""",
    ("ignored", "ranks are processes on this node, joined by NCCL"): """
        --distributed-executor-backend=* --pipeline-parallel-size=1""",
    ("ignored", "--host-cache-gib sizes the host memory for KV"): "--swap-space=*",
    ("ignored", "the kernels and the cache's layout are built in"): """--block-size=* -cc=*
        --compilation-config=* --attention-backend=* --moe-backend=* --mamba-cache-mode=*
        --max-cudagraph-capture-size=* --max-seq-len-to-capture=*""",
    ("ignored", "only text is served"): """--limit-mm-per-prompt=* --mm-encoder-tp-mode=*
        --mm-processor-cache-type=* --mm-processor-kwargs=* --media-io-kwargs=*""",
    ("refused", "Use -tp in a node, and a router between nodes"): "--pipeline-parallel-size=*",
    ("refused", "Use --override-generation-config"): "--generation-config=*",
    ("refused", "Use --max-num-batched-tokens"): "--chunked-prefill-size=*",
    ("refused", "To fit the model, use --quantization or -tp"): "--cpu-offload-gb=*",
    ("refused", "Put tokenizer.json in the model's folder"): "--tokenizer=*",
    ("refused", "Merge the adapter into the checkpoint"): "--enable-lora --lora-modules=*",
    ("refused", "Put a proxy with TLS before the server"): "--ssl-keyfile=* --ssl-certfile=*",
}
ROWS = {pattern: meaning for meaning, patterns in _TABLE.items() for pattern in patterns.split()}
ROWS |= {f"--no-{flag[2:]}": row for flag, row in ROWS.items() if row[0] == "ignored"}
