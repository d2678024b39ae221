"""Generation by our public calls and by those of `transformers`, each in a worker of its own."""

import time
from dataclasses import dataclass

import rustingbrain as rb

from .worker import peak_resident_mib

SMOLLM2 = rb.LmConfig(49152, 576, 30, 9, 3, 1536, max_seq_len=8192)
BFLOAT16, INT8 = "rustingbrain bfloat16", "rustingbrain int8"
EAGER, EAGER_FLOAT32, COMPILED = "transformers bfloat16", "transformers float32", "transformers compiled"


@dataclass(frozen=True)
class Task:
    """Greedy, with end tokens ignored. The whole call is timed, from text to text."""

    batch: int
    prompt: int
    new: int

    @property
    def tokens(self):
        """The new ones, or the prompt's where reading it is the point."""
        return self.batch * (self.new if self.new > 1 else self.prompt)


TASKS = {"decode": Task(1, 1, 128), "prefill": Task(1, 512, 1), "batch-16": Task(16, 16, 64)}


def save_random_model(folder, config):
    """It costs what a trained one does. Its tokenizer's 256 ids leave the head's size as it is."""
    lm = rb.TransformerLm(config, "numpy", "float32")
    lm.tokenizer = rb.Tokenizer.byte()
    lm.save(folder)


class Writer:
    def open(self, source, mode, device, threads=None):
        self.device, self.ours = device, mode in (BFLOAT16, INT8)
        if self.ours:
            self.lm = rb.load(source, device, "bfloat16", threads=threads, quantize="int8" if mode == INT8 else None)
            self.lm.tokenizer.end_ids = ()
            self.encode, self.decode = self.lm.tokenizer.encode, self.lm.tokenizer.decode
            return
        import torch
        import transformers

        if threads:
            torch.set_num_threads(threads)
        dtype = torch.float32 if mode == EAGER_FLOAT32 else torch.bfloat16
        self.lm = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(device)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.encode, self.decode = self.tokenizer.encode, self.tokenizer.decode
        self.lm.generation_config.eos_token_id = None
        self.options = dict(do_sample=False, pad_token_id=0)
        if mode == COMPILED:
            compiling = transformers.CompileConfig(fullgraph=True)
            compiling._compile_all_devices = True  # a rehearsal compiles too
            self.options |= dict(cache_implementation="static", compile_config=compiling)

    def time(self, task, rounds=1):
        """Seconds for each of some calls."""
        prompt = self.decode(self.encode(" a" * task.prompt)[: task.prompt])
        assert len(self.encode(prompt)) == task.prompt
        times = []
        for _ in range(rounds):
            start = time.perf_counter()
            self._write([prompt] * task.batch, task.new)
            times.append(time.perf_counter() - start)
        return times

    def _write(self, prompts, new):
        if self.ours:
            return self.lm.generate(prompts, new, temperature=0)
        inputs = self.tokenizer(prompts, return_tensors="pt").to(self.device)
        ids = self.lm.generate(**inputs, max_new_tokens=new, **self.options)[:, inputs["input_ids"].shape[1] :]
        assert ids.shape[1] == new
        return self.tokenizer.batch_decode(ids)

    def peak_mib(self):
        return peak_resident_mib()
