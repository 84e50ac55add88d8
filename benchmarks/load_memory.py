"""Peak GPU memory while weights load, beside their packed size.

python -m benchmarks.load_memory MODEL [--dummy] [--quantization FORMAT...]
"""

import argparse

import torch

from warpdecode.cli.hub import find_model
from warpdecode.engine.startup.device import choose_device
from warpdecode.model import load
from warpdecode.model.config import load_config
from warpdecode.weights.checkpoint import Checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dummy", action="store_true")
    parser.add_argument("--quantization", nargs="+", default=[None])
    args = parser.parse_args()
    folder, fetch = find_model(args.model, None)
    config, device = load_config(folder), choose_device("cuda")
    if fetch and not args.dummy:
        fetch()
    for quantization in args.quantization:
        loader = load.Loader(config, torch.bfloat16, load.target_format(config, quantization))
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        if args.dummy:
            size = loader.weight_bytes()
            loader.dummy_weights(device)
        else:
            size = loader.verify(Checkpoint(folder))
            loader.load_weights(Checkpoint(folder), device)
        peak = torch.cuda.max_memory_reserved()
        print(f"{quantization or 'as stored'}: {size / 2**30:.2f} GiB, peak {peak / size - 1:+.1%}")


if __name__ == "__main__":
    main()
