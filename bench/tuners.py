"""LoRA steps on the same conversations, by us and by transformers with peft."""

import time

import numpy as np

import rustingbrain as rb
from rustingbrain.data.examples.batches import PackedBatches
from rustingbrain.data.examples.reader import ExampleReader
from rustingbrain.formats import hub

from .conversations import conversations
from .worker import OURS, Contender

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_EXAMPLES, BATCH_SIZE, RANK, LEARNING_RATE, MAX_TOKENS = 320, 8, 16, 5e-4, 2048
UNSHARED = "no shared start"
"""Ours, with the system prompt computed for every example, as it is where examples have nothing in common."""
PEERS = ("padded", "packed", "compiled")
"""One example a sequence, as transformers' Trainer does it; packed as ours are, with logits for the targets alone; and
that with each layer compiled."""


class Tuner(Contender):
    def open(self, mode, precision):
        self.mode, self.device, self.steps = mode, "cpu", 0
        reader = ExampleReader(rb.Tokenizer.load(hub.find(MODEL).folder), MAX_TOKENS)
        self.examples = reader.read(enumerate(conversations(N_EXAMPLES))).kept
        self.batches = PackedBatches(self.examples, BATCH_SIZE, MAX_TOKENS, None, seed=0, share_start=mode == OURS)
        if mode in PEERS:
            self.step = self._peer(precision)
            return
        lm = rb.load(MODEL, "cpu", precision)
        lm.add_adapter(RANK)
        self.trainer = rb.Trainer(lm, rb.AdamW(LEARNING_RATE))
        self.step = lambda _: self.trainer.step(*self.batches(self.steps))

    def time(self, n_steps):
        """Tokens of the examples a second, padding left out, and the last loss."""
        start, n_tokens = time.perf_counter(), 0
        for _ in range(n_steps):
            members = [self.examples[i] for row in self.batches.members(self.steps) for i in row]
            loss = float(self.step(members))
            self.steps, n_tokens = self.steps + 1, n_tokens + sum(len(example.inputs) for example in members)
        return n_tokens / (time.perf_counter() - start), loss

    def _peer(self, precision):
        import peft
        import torch
        import transformers

        base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, precision))
        model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
        model.train()
        for layer in base.model.layers if self.mode == "compiled" else ():
            layer.compile()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)

        def padded_logits(members):
            length = max(len(example.inputs) for example in members)
            ids, labels = np.zeros((len(members), length), np.int64), np.full((len(members), length), -100)
            for row, (inputs, targets) in enumerate(members):
                ids[row, : len(inputs)], labels[row, : len(inputs)] = inputs, targets
            return model(torch.tensor(ids), use_cache=False).logits, torch.tensor(labels)

        def packed_logits(_):
            inputs, targets = self.batches(self.steps)
            ids, positions, labels = (torch.tensor(x).long() for x in (inputs.ids, inputs.positions, targets))
            kept = (labels >= 0).any(0).nonzero()[:, 0]
            return model(ids, position_ids=positions, logits_to_keep=kept, use_cache=False).logits, labels[:, kept]

        def step(members):
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                logits, labels = (padded_logits if self.mode == "padded" else packed_logits)(members)
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
            del logits
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step
