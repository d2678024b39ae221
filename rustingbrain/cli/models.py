"""Opens a language model for a command, and measures, merges or exports one."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rustingbrain as rb

from ..checks import one_of
from .options import Backend, Encoding, Json, Precision, Threads
from .output import print_json, print_text

Model = Annotated[str, Argument(help="A model folder, or a name on the Hugging Face Hub.")]
Quantize = Annotated[str | None, Option(help="int8 holds the weights in 8 bits, which is smaller and faster.")]


def language_model(
    path: str, backend: str, precision: str, threads: int | None, quantize: str | None = None
) -> "rb.TransformerLm":
    model = rb.load(path, backend, precision, threads=threads, quantize=quantize)
    if not isinstance(model, rb.TransformerLm):
        raise ValueError(f"{path} holds a {type(model).__name__}, not a language model; see rustingbrain predict.")
    return model


def evaluate(
    model: Model,
    text: Annotated[list[Path], Argument(help="Text, or examples as finetune takes them.")],
    seq_len: Annotated[int | None, Option(help="Tokens a window. [default: max_seq_len, at most 2048]")] = None,
    encoding: Encoding = "utf-8",
    text_field: Annotated[str | None, Option(help="The field or column that holds the text. [default: text]")] = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
    quantize: Quantize = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Measure a model's loss, perplexity and bits per byte on text, or on the answers of examples."""
    lm = language_model(model, backend, precision, threads, quantize)
    report = lm.evaluate(text, seq_len=seq_len, encoding=encoding, text_field=text_field)
    if as_json:
        print_json(report)
    else:
        line = "loss {loss:.4f}  perplexity {perplexity:.2f}  bits per byte {bits_per_byte:.4f}  ({tokens:,} tokens)"
        print_text(line.format(**report))


def merge(
    model: Annotated[str, Argument(help="An adapter's folder, or its name on the Hugging Face Hub.")],
    out: Annotated[Path, Option(help="The folder for the whole model.")],
    dtype: Annotated[str, Option(help="float32 or bfloat16.")] = "float32",
    overwrite: Annotated[bool, Option("--overwrite", help="Save even if --out is not empty.")] = False,
    as_json: Json = False,
) -> None:
    """Save an adapter's base model with the adapter merged in."""
    from ..formats import folder, lm

    one_of("--dtype", dtype, lm.DTYPES)
    folder.check_destination(out, overwrite, replace_model=False)
    adapted = language_model(model, "numpy", "float32", None)
    if adapted.adapter_config is None:
        raise ValueError(f"{model} has no adapter to merge.")
    if out.resolve() in (Path(model).resolve(), Path(adapted.source or model).resolve()):
        raise ValueError(f"{out} holds the adapter or its base model, which would be lost. Choose another --out.")
    adapted.save(out, dtype=dtype, overwrite=overwrite)
    if as_json:
        print_json({"out": str(out), "dtype": dtype})
    else:
        print_text(f"Saved the merged model to {out} ({dtype}).")


def export(
    model: Model,
    out: Annotated[Path, Option(help="The GGUF file to write.")],
    type: Annotated[str, Option(help="q8_0 or f16.")] = "q8_0",
    context_length: Annotated[int | None, Option(help="Declare a shorter context than the model's.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Write a language model as a GGUF file for llama.cpp."""
    from ..formats import gguf

    type = type.lower()
    one_of("--type", type, gguf.TYPES)
    gguf.check_destination(out, overwrite, replace_export=False)
    language_model(model, "cpu", "auto", None).export(out, type, context_length=context_length, overwrite=overwrite)
    size = out.stat().st_size
    if as_json:
        print_json({"out": str(out), "type": type, "bytes": size})
    else:
        print_text(f"Wrote {out} ({type}, {size / 2**20:,.1f} MiB).")
