"""Every command. A command imports what it needs, so that `--help` starts at once."""

import asyncio
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import fields
from importlib.metadata import version
from inspect import Parameter, Signature, signature
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import typer
from typer import Argument, Option

from warpdecode import options
from warpdecode.cli.access import choose_keys, parse_origins
from warpdecode.cli.bench.client import BenchError
from warpdecode.cli.bench.results import format_json, format_table
from warpdecode.cli.bench.run import BenchOptions, run_bench
from warpdecode.cli.translate import TranslatedCommand
from warpdecode.logs import configure_logging
from warpdecode.options import EngineOptions, ServerOptions
from warpdecode.protocol import StartupError

Options = TypeVar("Options", EngineOptions, ServerOptions, BenchOptions)
_Command = Callable[..., None]
_Json = list[str] | None
_SUFFIXES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}  # As in vLLM.

app = typer.Typer(
    help="A small, fast inference server for Qwen3-style mixture-of-experts models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    configure_logging()
    try:
        app(prog_name="warpdecode")
    except (StartupError, BenchError) as error:
        _fail(str(error))


def _fail(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(1)


def _tokens(text: str) -> int | None:
    if text.lower() in ("auto", "-1"):
        return None
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+(?=[km]))?)([kKmM]?)", text.strip())
    if not match or not (count := round(float(match[1]) * _SUFFIXES[match[2]])):
        raise typer.BadParameter(f"{text!r} is not auto, or a count such as 4096, 32k or 32K.")
    return count


def _ranks(text: str) -> Any:
    return Option("--tensor-parallel-size", "-tp", min=1, metavar="N", help=text)


def _with_flags_of(*kinds: type) -> Callable[[_Command], _Command]:
    """Typer reads the signature, so its `**flags` becomes the flags that `kinds` declare."""
    declared = []
    for field in chain(*map(fields, kinds)):
        if field.metadata:
            option = Option(*field.metadata["names"], **field.metadata["details"])
            hint = Annotated[field.type, option]  # type: ignore[name-defined]
            flag = Parameter(field.name, Parameter.KEYWORD_ONLY, default=field.default)
            declared.append(flag.replace(annotation=hint))

    def extend(command: _Command) -> _Command:
        context, *own, _ = signature(command).parameters.values()
        command.__signature__ = Signature([context, *declared, *own])  # type: ignore[attr-defined]
        return command

    return extend


def _from_flags(kind: type[Options], context: typer.Context, **parsed: Any) -> Options:
    """Each field takes its value in `parsed`, or the flag of the same name, or its default."""
    flags = context.params | parsed
    return kind(**{field.name: flags[field.name] for field in fields(kind) if field.name in flags})


@app.callback(invoke_without_command=True)
def _root(show: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    if show:
        print(version("warpdecode"))
        raise typer.Exit


@app.command(cls=TranslatedCommand)
@_with_flags_of(ServerOptions, EngineOptions)
def serve(
    context: typer.Context,
    *,
    model: Annotated[str, Argument(help="A checkpoint's folder, or its Hugging Face name.")],
    served_model_name: Annotated[
        list[str] | None, Option(metavar="NAME...", help="Replies have the first. Else MODEL.")
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on Hugging Face.")] = None,
    download_dir: Annotated[Path | None, Option(help="The Hugging Face cache to use.")] = None,
    config: Annotated[str | None, Option(metavar="FILE", help="More flags, in YAML.")] = None,
    hf_overrides: Annotated[_Json, Option(metavar="JSON", help="Over config.json.")] = None,
    override_generation_config: Annotated[
        _Json, Option(metavar="JSON", help="Sampling defaults.")
    ] = None,
    default_chat_template_kwargs: Annotated[
        _Json, Option(metavar="JSON", help="For the template.")
    ] = None,
    tensor_parallel_size: Annotated[
        int, _ranks("GPUs to shard the model over, with a process for each.")
    ] = EngineOptions.tensor_parallel_size,
    data_parallel_size: Annotated[
        str, Option("--data-parallel-size", "-dp", metavar="N|auto", help="Engines on one port.")
    ] = "1",
    max_model_len: Annotated[
        int | None, Option(parser=_tokens, metavar="N", help="The context. By default, what fits.")
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None, Option(parser=_tokens, metavar="N", help="In a step. 8192, or 512 on the CPU.")
    ] = None,
    api_key: Annotated[  # Typer would split a list's variable at its spaces.
        list[str] | None, Option(help="One or more. By default, WARPDECODE_API_KEY.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="A site that may call. May be repeated.")
    ] = None,
    **flags: Any,
) -> None:
    """Serve a model over an OpenAI-compatible API. It also takes most of vLLM's flags."""
    if download_dir:  # The Hub's library reads this on import, in the engine's process too.
        os.environ["HF_HUB_CACHE"] = str(download_dir)
    from warpdecode.cli.hub import find_model, remove_partial_files
    from warpdecode.cli.serve import run_server
    from warpdecode.model.config import load_config, require_divisible

    if not 0 < flags["gpu_memory_utilization"] <= 1:
        raise typer.BadParameter("--gpu-memory-utilization must be above 0 and at most 1.")
    if not re.fullmatch(r"auto|[1-9][0-9]?", data_parallel_size):
        raise typer.BadParameter("--data-parallel-size must be auto, or from 1 to 99.")
    keys = choose_keys(api_key or [], flags["no_api_key"], flags["host"])
    origins = parse_origins(allowed_origins or [])
    overrides = _json_object("--hf-overrides", hf_overrides)
    variables = _json_object("--default-chat-template-kwargs", default_chat_template_kwargs)
    name, *aliases = dict.fromkeys(served_model_name or [model])
    if model.lower().endswith(".gguf"):
        load_config(Path(model))  # Refuses it by name.
    folder, fetch = find_model(model, revision)
    # A wrong architecture explains more than its tokenizer would, and a wrong size starts no rank.
    require_divisible(load_config(folder, overrides), tensor_parallel_size)
    flags |= {"model": folder, "hf_overrides": overrides}
    engine_options = _from_flags(EngineOptions, context, **flags)
    server_options = _from_flags(
        ServerOptions,
        context,
        **flags,
        served_model_name=name or model,
        model_aliases=tuple(aliases),
        generation_config=_json_object("--override-generation-config", override_generation_config),
        template_kwargs=variables,
        data_parallel_size=None if data_parallel_size == "auto" else int(data_parallel_size),
        api_keys=keys,
        allowed_origins=origins,
    )
    failure = asyncio.run(run_server(server_options, engine_options, fetch))
    if fetch:
        remove_partial_files(model)  # The engine is killed, even in the middle of its download.
    if failure:
        _fail(failure)


def _json_object(flag: str, texts: _Json) -> dict[str, Any]:
    """The keys of all the flag's values, since --rope-scaling is one more --hf-overrides."""
    try:
        values = [json.loads(text) for text in texts or []]
    except ValueError as error:
        raise typer.BadParameter(f"{flag} is not valid JSON: {error}.") from None
    if not all(isinstance(value, dict) for value in values):
        raise typer.BadParameter(f"{flag} must be a JSON object.")
    return {key: item for value in values for key, item in value.items()}


@app.command()
def check(
    shape: Annotated[str | None, Option(help="Only this model's shape, such as 30B.")] = None,
    format: Annotated[str | None, Option(help="Only this weight format, such as nvfp4.")] = None,
    tensor_parallel_size: Annotated[int, _ranks("Instead, compare this many ranks with one.")] = 1,
    device: Annotated[options.Device, Option(help="Where those ranks run.")] = "cuda",
) -> None:
    """Compare every kernel with its PyTorch twin on this GPU. Exits 1 on a mismatch."""
    from warpdecode.cli.check import run_check
    from warpdecode.cli.check_ranks import check_ranks

    if tensor_parallel_size == 1:
        if device == "cpu":
            raise typer.BadParameter("--device cpu needs a --tensor-parallel-size above 1.")
        if not run_check(shape, format):
            _fail("Some kernels do not match their twins on this GPU. Do not serve from it.")
    elif shape or format:
        raise typer.BadParameter("--tensor-parallel-size takes neither --shape nor --format.")
    elif not check_ranks(tensor_parallel_size, device):
        _fail(f"{tensor_parallel_size} ranks do not match one. Do not serve from them.")


@app.command(cls=TranslatedCommand)
def tune(
    context: typer.Context,
    model: Annotated[str, Argument(help="As for serve. Only its config is read.")],
    revision: Annotated[str | None, Option(help="As for serve, like the next four.")] = None,
    quantization: options.Quantization | None = None,
    prefill_activations: options.PrefillActivations = EngineOptions.prefill_activations,
    kv_cache_dtype: options.KvCacheDType = EngineOptions.kv_cache_dtype,
    tensor_parallel_size: Annotated[int, _ranks("One GPU tunes a rank's shard.")] = 1,
    rows: Annotated[
        list[int] | None,
        Option(min=1, metavar="N", help="Only steps of this many rows. May be repeated."),
    ] = None,
) -> None:
    """Find the fastest kernel tiles for a model on this GPU, which serve then uses."""
    from warpdecode.cli.hub import find_model
    from warpdecode.engine.startup.device import choose_device

    most = options.DEFAULT_BATCHED_TOKENS["cuda"]
    if rows and max(rows) > most:
        raise typer.BadParameter(f"--rows must be at most {most}.")
    if choose_device("auto").type != "cuda":
        raise StartupError("No CUDA GPU was found, so there are no kernels to tune.")
    from warpdecode.cli.tune import run_tune

    engine_options = _from_flags(EngineOptions, context, model=find_model(model, revision)[0])
    run_tune(engine_options, rows or [1 << n for n in range(most.bit_length())])


@app.command()
@_with_flags_of(BenchOptions)
def bench(
    context: typer.Context,
    *,
    url: Annotated[str, Argument(help="Any OpenAI-compatible server, with or without /v1.")],
    concurrency: Annotated[
        str, Option(metavar="N[,N...]", help="Clients at once, for each run.")
    ] = "1",
    agents: Annotated[bool, Option("--agents", help="Replay a coding agent's sessions.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    **flags: Any,
) -> None:
    """Measure a server's time to first token, time per token and throughput."""
    levels = [level.strip() for level in concurrency.split(",")]
    if not all(level.isdecimal() and int(level) for level in levels):
        raise typer.BadParameter("--concurrency must be positive integers, such as 1,4,32.")
    plain_only = ("num_requests", "prompt_tokens", "max_tokens")
    for name in plain_only if agents else ("history_tokens", "turns"):
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            problem = "does not go with" if agents else "needs"
            raise typer.BadParameter(f"--{name.replace('_', '-')} {problem} --agents.")
    results = run_bench(_from_flags(BenchOptions, context, concurrency=tuple(map(int, levels))))
    print(format_json(results) if as_json else format_table(results))
    if num_failed := sum(result.num_failed for result in results):
        _fail(f"{num_failed} of the requests failed.")
